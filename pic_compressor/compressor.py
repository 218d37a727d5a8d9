"""The compressor: a frozen pass over each segment, then one pass of its memory tokens under the block-causal mask."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .adapters import add_adapters
from .attention import Pass
from .backbone import Rotation, hide_weights, share_layers
from .carriers import Converter, KvWriter, SegmentBatch
from .configuration_pic import PicCompressorConfig
from .reader import Reader

EMBEDDINGS_LAYERS = 6


def depth(config: PicCompressorConfig, base: PreTrainedModel) -> int:
    """How many of the base's layers compress."""
    layers = base.config.num_hidden_layers
    if (config.compressor_layers or 0) > layers:
        raise ValueError(f"compressor_layers is {config.compressor_layers}, and the base has {layers} layers.")
    shallow = config.carrier == "embeddings" and config.form == "corrected"
    return config.compressor_layers or (min(EMBEDDINGS_LAYERS, layers) if shallow else layers)


class Compressor(nn.Module):
    """All that is trained to write memories. `reader` runs the frozen base, to `depth` layers."""

    rarity: Tensor

    def __init__(self, config: PicCompressorConfig, base: PreTrainedModel, reader: Reader, decoder_hidden: int) -> None:
        super().__init__()
        self.config, self.reader = config, reader
        hidden, layers = base.config.hidden_size, depth(config, base)
        self.model = share_layers(base, layers)
        if config.carrier == "kv":
            # Slots are made from each layer's input, so memory tokens stop at the last layer's door.
            self.model.norm = self.model.layers.pop(-1).input_layernorm
            shape = (hidden, base.config.num_key_value_heads, reader.head_size, config.correction_rank)
            self.writers = nn.ModuleList(KvWriter(*shape) for _ in range(layers))
        else:
            self.converter = Converter(hidden, decoder_hidden, corrects=config.form == "corrected")
        hide_weights(self.model)
        add_adapters(self.model, config.lora_rank, config.lora_targets)
        self.memory_token = nn.Parameter(
            torch.randn(config.segment_size, hidden) * base.config.initializer_range
            if config.form == "plain"
            else torch.zeros(hidden)
        )
        self.register_buffer("rarity", torch.zeros(base.config.vocab_size))

    def forward(self, batch: SegmentBatch) -> Tensor:
        """`kv`: slots (layers, 2, heads, slots, head size). `embeddings`: the converter's (slots, hidden)."""
        is_kv = self.config.carrier == "kv"
        sink = self.reader.sink()
        with torch.no_grad():
            embeddings = self.reader.embed(batch.ids)
            context = Pass(batch.tokens, sink.keys, sink.values, keep_states=True, keep_inputs=is_kv)
            context.run(self.reader.layers, embeddings, sink.width + batch.offsets)

        if self.config.form == "plain":
            tokens, positions = self.memory_token[batch.ranks], batch.segment_lengths + batch.ranks
        else:
            means = batch.block_sum(batch.block_softmax(batch.salience)[:, None] * embeddings)
            tokens, positions = means + self.memory_token, batch.centres
        memory = Pass(batch.slots, context.keys, context.values, self.visible(batch, sink.width), keep_inputs=is_kv)
        last = memory.run(self.model, tokens.to(embeddings.dtype), sink.width + positions)
        if not is_kv:
            return self.converter(last)

        free_of_position = Rotation(self.model, -(sink.width + batch.offsets[:, None]))
        slots = []
        for layer, (writer, memory_inputs) in enumerate(zip(self.writers, [*memory.inputs, last], strict=True)):
            keys, values = (
                batch.tokens.pack(x[layer][:, :, sink.width :].transpose(1, 2)) for x in (context.keys, context.values)
            )
            states = torch.stack([free_of_position(keys), values], dim=2)
            slots.append(writer(batch, states, context.inputs[layer], memory_inputs).permute(2, 1, 0, 3))
        return torch.stack(slots)

    def visible(self, batch: SegmentBatch, sink_width: int) -> Tensor:
        """What memory tokens see, (segments, slots, sink + tokens + slots): the sink, their block, earlier memory."""
        segments, slots = batch.slots.shape
        everything = batch.in_block.new_ones(segments, slots, sink_width + slots)
        context = batch.in_block if self.config.mask == "block" else batch.tokens.real[:, None].expand(-1, slots, -1)
        return torch.cat([everything[..., :sink_width], context, everything[..., sink_width:].tril()], dim=-1)
