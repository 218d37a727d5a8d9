"""What each cell of a text is worth, judged by making the decoder repeat the text; or of a picture, by its replies.

A cell's worth is the largest, over the repeat's positions p and the query heads that read it, of

    attention(p → cell) · ‖W_O v‖ · g_p

where g_p is the norm of the gradient, at that layer's attention output, of the last states' summed squared norm. This
is kvpress's KVgrad, which builds on KVzip (Kim et al. 2025). Where quantised projections give no gradients, g_p
is one over the norm of the layer's input.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..attention.architecture import AttentionLayer
from ..attention.cache import MemoryCache
from ..attention.packing import Packing
from ..decoder.passes import Pass
from ..decoder.reader import Reader
from .batch import unit_rms

REQUEST = "\n\nRepeat the previous context exactly."
FLOOR = 1e-12  # under the logarithm


def repeat_request(reader: Reader) -> list[int]:
    return reader.layout.ids(REQUEST) + reader.layout.turn_end


class Oracle:
    def __init__(self, reader: Reader) -> None:
        self.reader, self.request = reader, repeat_request(reader)
        self.layers = [layer for layer in reader.architecture.attention.values() if not layer.window]
        self.metrics = {layer: self._output_metric(layer) for layer in self.layers}

    @property
    def longest(self) -> int:
        """The most tokens that fit the window twice."""
        return (self.reader.window - len(self.reader.layout.sink) - len(self.request)) // 2

    @torch.no_grad()
    def _output_metric(self, layer: AttentionLayer) -> Tensor:
        """W_Oᵀ W_O for each query head, (kv heads, group, value size, value size). Quantised weights give it too."""
        project = self.reader.decoder.twin.get_submodule(layer.output_projection).forward
        basis = torch.eye(layer.heads * layer.value_size, dtype=self.reader.decoder.dtype, device=layer.device)
        columns = (project(basis) - project(0 * basis[:1])).float().unflatten(0, (layer.kv_heads, -1, layer.value_size))
        return columns @ columns.mT

    def __call__(self, ids: list[int]) -> tuple[Tensor, Tensor]:
        return self.judge(self.reader.embed(self.reader.tensor(ids)), self.request + ids)

    @torch.inference_mode(False)
    @torch.no_grad()
    def judge(self, context: Tensor, following: list[int]) -> tuple[Tensor, Tensor]:
        """The compressed layers' inputs, (layers, tokens, hidden), and log worths, (layers, tokens, heads)."""
        reader, start, compressed = self.reader, len(self.reader.layout.sink), self.reader.architecture.compressed
        inputs: list[Tensor] = []
        cache, positions = reader.prefill([[reader.layout.sink]]), start + reader.tensor(range(len(context)))
        text = Pass(cache, Packing([len(context)], positions.device), positions, wanted=positions[:0])
        text.depth, text.observe = reader.architecture.cached_depth, lambda _, __, states: inputs.append(states)
        reader.run(text, context)
        queries, pulls = self._repeat(cache, following, start + len(context))
        worth: dict[int, Tensor] = {}
        for layer in self.layers:
            held, text_cells = cache.layers[layer.cache_index], slice(start, start + len(context))
            attention = attention_weights(layer, queries[layer.index], held.keys[0])[..., text_cells]
            pulled = (attention * pulls[layer][:, None]).amax(dim=2)
            values = held.values[0, :, None, text_cells, : layer.value_size].float()
            sizes = ((values @ self.metrics[layer]) * values).sum(dim=-1).clamp(min=0).sqrt()
            found = ((pulled * sizes).amax(dim=1).T + FLOOR).log().to(positions.device)
            worth[layer.cache_index] = found.maximum(worth.get(layer.cache_index, found))
        layer_inputs = torch.stack([unit_rms(inputs[layer.index].float()) for layer in compressed])
        return layer_inputs, torch.stack([worth[layer.cache_index] for layer in compressed])

    @torch.enable_grad()
    def _repeat(
        self, cache: MemoryCache, ids: list[int], start: int
    ) -> tuple[dict[int, Tensor], dict[AttentionLayer, Tensor]]:
        """Read the ids. Returns each layer's queries, and g for each token."""
        reader, paths = self.reader, [layer.output_projection for layer in self.layers]
        queries: dict[int, Tensor] = {}
        outputs: dict[str, Tensor] = {}

        def note(path: str, inputs: Tensor, output: Tensor) -> Tensor:
            return outputs.setdefault(path, output) if path in paths else output

        positions = start + reader.tensor(range(len(ids)))
        forward = Pass(cache, Packing([len(ids)], positions.device), positions, queries=queries, adapter=note)
        inputs: list[Tensor] = []
        forward.is_normed, forward.observe = False, lambda _, hidden, __: inputs.append(hidden.detach())
        norm = reader.run(forward, reader.embed(reader.tensor(ids)).requires_grad_()).float().square().sum()
        pulls = [1 / inputs[layer.index].float().norm(dim=-1).to(layer.device) for layer in self.layers]
        with allowing_no_gradients(reader):  # the root keeps them at a size that 16 bits hold
            gradients = torch.autograd.grad(norm / norm.detach().sqrt(), [outputs[path] for path in paths])
            pulls = [gradient.float().norm(dim=-1).flatten() for gradient in gradients]
        return queries, dict(zip(self.layers, pulls, strict=True))


@contextmanager
def allowing_no_gradients(reader: Reader) -> Iterator[None]:
    """Leaves the block if the decoder is quantised, and its projections have no backward pass."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or not hasattr(reader.model.config, "quantization_config"):
            raise


def attention_weights(layer: AttentionLayer, queries: Tensor, keys: Tensor) -> Tensor:
    """(kv heads, group, queries, cells), of the last tokens over a row's own."""
    logits = layer.scale * queries.float().transpose(0, 1).unflatten(0, (len(keys), -1)) @ keys.float()[:, None].mT
    logits = (logits / layer.cap).tanh() * layer.cap if layer.cap else logits
    is_later = torch.ones_like(logits[0, 0], dtype=torch.bool).triu(keys.shape[1] - len(queries) + 1)
    totals = logits.masked_fill_(is_later, -torch.inf).logsumexp(dim=-1, keepdim=True)
    if layer.sinks is not None:
        totals = totals.logaddexp(layer.sinks.float().view(len(keys), -1, 1, 1))
    return logits.sub_(totals).exp_()
