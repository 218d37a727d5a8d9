"""What each cell of a text is worth, judged by making the decoder repeat the text; or of a picture, by its replies.

A cell's worth is the largest, over the repeat's positions p and the head's query heads, of

    attention(p → cell) · ‖W_O v‖ · g_p

where g_p is the norm of the gradient, at that layer's attention output, of the last states' summed squared norm. This
is kvpress's KVgrad, which builds on KVzip (Kim et al. 2025).
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from .attention.packing import Packing
from .attention.rotation import Rotation
from .decoder.layers import Layer, Step
from .decoder.passes import Pass
from .decoder.reader import Reader
from .writers.batch import unit_rms

REQUEST = "\n\nRepeat the previous context exactly."
FLOOR = 1e-12  # under the logarithm


class Oracle:
    def __init__(self, reader: Reader) -> None:
        self.reader, self.request = reader, reader.layout.ids(REQUEST) + reader.layout.turn_end
        heads = reader.model.config.num_attention_heads
        self.metrics = [self._output_metric(reader.stack.layers[at], heads) for at in reader.stack.compressed]

    @property
    def longest(self) -> int:
        """The most tokens that fit the window twice."""
        return (self.reader.window - len(self.reader.layout.sink) - len(self.request)) // 2

    @torch.no_grad()
    def _output_metric(self, layer: Layer, heads: int) -> Tensor:
        """W_Oᵀ W_O for each query head, (kv heads, group, head size, head size). Quantised weights give it too."""
        like, project = self.reader.model.get_input_embeddings().weight, layer.projections["o_proj"]
        basis = torch.eye(heads * layer.head_size, dtype=like.dtype, device=layer.device)
        columns = (project(basis) - project(0 * basis[:1])).float().unflatten(0, (layer.kv_heads, -1, layer.head_size))
        return columns @ columns.mT

    def __call__(self, ids: list[int]) -> tuple[Tensor, Tensor]:
        return self.judge(self.reader.embed(self.reader.tensor(ids)), self.request + ids)

    def judge(self, context: Tensor, following: list[int]) -> tuple[Tensor, Tensor]:
        """The compressed layers' inputs, (layers, tokens, hidden), and log worths, (layers, tokens, heads)."""
        reader, stack, start = self.reader, self.reader.stack, len(self.reader.layout.sink)
        inputs: list[Tensor] = []
        hiddens: list[Tensor] = []
        outputs: list[Tensor] = []
        repeat = reader.tensor(following)
        positions = start + len(context) + torch.arange(len(repeat), device=repeat.device)
        with torch.no_grad():
            cache = reader.prefill([[reader.layout.sink]])
            text = Pass(cache, Packing([len(context)], repeat.device), start + reader.tensor(range(len(context))))
            reader.run(text, context, repeat[:0], lambda _, __, own: inputs.append(own))
        with torch.inference_mode(False), torch.enable_grad():
            layers = [
                replace(
                    layer,
                    projections={**layer.projections, "o_proj": partial(_noted, layer.projections["o_proj"], outputs)},
                )
                for layer in stack.layers
            ]
            again = Pass(cache, Packing([len(repeat)], repeat.device), positions)
            last = again.run(
                layers, reader.embed(repeat).requires_grad_(), None, lambda _, own, __: hiddens.append(own)
            )
            norm = last.float().square().sum()
            pulls = torch.autograd.grad(norm / norm.detach().sqrt(), outputs)  # at a size that 16 bits hold
        with torch.no_grad():
            worth = []
            for at, metric in zip(stack.compressed, self.metrics, strict=True):
                layer, held, text_cells = stack.layers[at], cache.layers[at], slice(start, start + len(context))
                turn = Rotation.by(positions[:, None], layer.frequencies, layer.rotary_gain)
                _, query, _, _ = layer.begin(hiddens[at].to(layer.device), turn)
                attention = _attention(layer, query, held.keys[0])[..., text_cells]
                pulled = (attention * pulls[at].float().norm(dim=-1)[:, None]).amax(dim=2)
                values = held.values[0, :, None, text_cells].float()
                sizes = ((values @ metric) * values).sum(dim=-1).clamp(min=0).sqrt()
                worth.append(((pulled * sizes).amax(dim=1).T + FLOOR).log().to(repeat.device))
            return torch.stack([unit_rms(inputs[at].float()) for at in stack.compressed]), torch.stack(worth)


def _noted(step: Step, outputs: list[Tensor], inputs: Tensor) -> Tensor:
    outputs.append(step(inputs))
    return outputs[-1]


def _attention(layer: Layer, query: Tensor, keys: Tensor) -> Tensor:
    """(kv heads, group, queries, cells), of the last tokens over a row's own."""
    logits = layer.scale * query.float().transpose(0, 1).unflatten(0, (len(keys), -1)) @ keys.float()[:, None].mT
    logits = (logits / layer.cap).tanh() * layer.cap if layer.cap else logits
    is_later = torch.ones_like(logits[0, 0], dtype=torch.bool).triu(keys.shape[1] - len(query) + 1)
    return logits.masked_fill_(is_later, -torch.inf).softmax(dim=-1)
