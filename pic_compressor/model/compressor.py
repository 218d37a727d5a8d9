"""The compressor: a frozen pass over each segment, then one pass of its memory tokens under the block-causal mask."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .adapters import add_adapters
from .attention import Pass, SegmentPass
from .carriers import Converter, KvWriter, SegmentBatch
from .configuration_pic import PicCompressorConfig
from .decoder import hide_weights, share_layers
from .memory import Routes
from .reader import Reader
from .rotation import Rotation
from .scorer import Scorer
from .selection import Selector

SHALLOW_LAYERS = 6


def depth(config: PicCompressorConfig, base: PreTrainedModel) -> int:
    """How many of the base's layers the memory tokens run through."""
    layers = base.config.num_hidden_layers
    if (config.compressor_layers or 0) > layers:
        raise ValueError(f"compressor_layers is {config.compressor_layers}, and the base has {layers} layers.")
    shallow = config.form == ("corrected" if config.carrier == "embeddings" else "selected")
    return config.compressor_layers or (min(SHALLOW_LAYERS, layers) if shallow else layers)


class Compressor(nn.Module):
    """All that is trained to write memories. `reader` runs the frozen base over the text."""

    rarity: Tensor

    def __init__(self, config: PicCompressorConfig, base: PreTrainedModel, reader: Reader, decoder_hidden: int) -> None:
        super().__init__()
        self.config, self.reader = config, reader
        hidden, layers = base.config.hidden_size, depth(config, base)
        if config.segment_size + len(reader.sink_ids) > (window := base.config.max_position_embeddings):
            raise ValueError(
                f"segment_size {config.segment_size:,} and the sink do not fit the base's window of {window:,}."
            )
        self.model = share_layers(base, layers)
        heads = base.config.num_key_value_heads, reader.head_size
        if config.form == "selected":
            self.selector = Selector(hidden, base.config.num_hidden_layers, *heads, 2 * config.correction_rank)
        elif config.carrier == "kv":
            # Slots are made from each layer's input, so memory tokens stop at the last layer's door.
            self.model.norm = self.model.layers.pop(-1).input_layernorm
            self.writers = nn.ModuleList(KvWriter(hidden, *heads, config.correction_rank) for _ in range(layers))
        else:
            self.converter = Converter(hidden, decoder_hidden, corrects=config.form == "corrected")
        hide_weights(self.model)
        add_adapters(self.model, config.lora_rank, config.lora_targets)
        self.memory_token = nn.Parameter(
            torch.randn(config.segment_size, hidden) * base.config.initializer_range
            if config.form == "plain"
            else torch.zeros(hidden)
        )
        self.scorer = Scorer(hidden) if config.salience == "learned" else None
        self.register_buffer("rarity", torch.zeros(base.config.vocab_size))

    def forward(self, batch: SegmentBatch, soft: bool = False) -> tuple[Tensor, Routes | None]:
        """`kv`: slots (layers, 2, heads, slots, head size). `embeddings`: the converter's (slots, hidden)."""
        selects = self.config.form == "selected"
        pools = self.config.carrier == "kv" and not selects
        keep = (lambda layer, inputs: inputs) if pools else None
        encode = self.selector.token_encoder() if selects else keep
        sink = self.reader.sink()
        with torch.no_grad():
            embeddings = self.reader.embed(batch.ids)
            context = SegmentPass(batch.tokens, sink.keys, sink.values, keep_states=True, encode_inputs=encode)
            context.fill(self.reader.layers, embeddings, sink.width + batch.offsets)

        if self.config.form == "plain":
            tokens, positions = self.memory_token[batch.ranks], batch.segment_lengths + batch.ranks
        else:
            means = batch.block_sum(batch.block_softmax(batch.salience)[:, None] * embeddings)
            tokens, positions = means + self.memory_token, batch.centres
        seen = [context.after_past(i, context.keys[i], context.values[i]) for i in range(len(self.model.layers))]
        past_keys, past_values = [keys for keys, _ in seen], [values for _, values in seen]
        memory = Pass(batch.slots, past_keys, past_values, self.visible(batch, sink.width), encode_inputs=keep)
        last = memory.run(self.model, tokens.to(embeddings.dtype), sink.width + positions)
        if selects:
            return self.selector(batch, context, last, self.model, sink.width, soft)
        return self._pool(batch, context, [*memory.inputs, last], sink.width) if pools else self.converter(last), None

    def _pool(self, batch: SegmentBatch, context: Pass, memory_states: list[Tensor], sink_width: int) -> Tensor:
        free_of_position = Rotation(self.model, -(sink_width + batch.offsets[:, None]))
        slots = []
        for layer, (writer, memory_inputs) in enumerate(zip(self.writers, memory_states, strict=True)):
            states = torch.stack([free_of_position(context.keys[layer]), context.values[layer]], dim=2)
            slots.append(writer(batch, states, context.inputs[layer], memory_inputs).permute(2, 1, 0, 3))
        return torch.stack(slots)

    def visible(self, batch: SegmentBatch, sink_width: int) -> Tensor:
        """What memory tokens see, (segments, slots, sink + tokens + slots): the sink, their block, earlier memory."""
        segments, slots = batch.slots.shape
        everything = batch.in_block.new_ones(segments, slots, sink_width + slots)
        context = batch.in_block if self.config.mask == "block" else batch.tokens.real[:, None].expand(-1, slots, -1)
        return torch.cat([everything[..., :sink_width], context, everything[..., sink_width:].tril()], dim=-1)
