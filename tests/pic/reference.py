"""The method written the slow way, on the stock model: one dense mask over Z = [sink, X, M], and loops."""

import copy
import functools
import math
from itertools import pairwise

import torch
from torch.nn import functional as F
from transformers import DynamicCache
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from pic_compressor import Memory
from pic_compressor.model.writers.adapters import CompressorLinear


def dense_mask(sink, edges, kind):
    tokens, slots = edges[-1], len(edges) - 1
    size, memory = sink + tokens + slots, sink + tokens
    allowed = torch.zeros(size, size, dtype=torch.bool)
    for query in range(size):
        for key in range(query + 1):
            if query < memory or key < sink or key >= memory:  # context is causal; memory sees the sink and memory
                allowed[query, key] = True
            else:
                block = query - memory
                allowed[query, key] = kind == "global" or edges[block] <= key - sink < edges[block + 1]
    return torch.zeros(1, 1, size, size).masked_fill(~allowed, -torch.inf)


def rms(x):
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()


def segment_slots(model, segment):
    """One segment's slots, laid out as in a `Memory`. For the selected form, also each cell's owner and place."""
    compressor, config, sink = model.compressor, model.config, len(model.layout.sink)
    stock = copy.deepcopy(model.decoder.model)
    stock.set_attn_implementation("eager")
    stock.layers = stock.layers[: compressor.depth if config.carrier == "embeddings" else None]
    blocks, length = [slice(*pair) for pair in pairwise(segment.edges.tolist())], len(segment.ids)
    salience, words = torch.tensor(segment.salience), stock.embed_tokens(torch.tensor(segment.ids))
    if config.form == "plain":
        tokens, places = compressor.memory_token[: len(blocks)], [length + t for t in range(len(blocks))]
    else:
        tokens = torch.stack([salience[b].softmax(0) @ words[b] for b in blocks]) + compressor.memory_token
        places = [(b.start + b.stop - 1) / 2 for b in blocks]

    is_memory = (torch.arange(sink + length + len(blocks)) >= sink + length)[:, None]
    for name, ours in compressor.model.named_modules():
        if isinstance(ours, CompressorLinear) and (factors := ours.base_layer.factors):
            delta = factors[1].weight @ factors[0].weight
            stock.get_submodule(name).register_forward_hook(lambda _, x, y, d=delta: y + is_memory * (x[0] @ d.T))
    inputs, outputs = [], []
    for layer in stock.layers:
        layer.input_layernorm.register_forward_hook(lambda _, x, y: inputs.append(y[0]))
        layer.register_forward_hook(lambda _, x, y: outputs.append(y[0]))
    last = stock(
        inputs_embeds=torch.cat([stock.embed_tokens(torch.tensor(model.layout.sink)), words, tokens])[None],
        attention_mask=dense_mask(sink, segment.edges.tolist(), config.mask),
        position_ids=torch.tensor([[*range(sink + length), *(sink + place for place in places)]]).float(),
    ).last_hidden_state[0, sink + length :]

    if config.carrier == "embeddings":
        converted = 0.3 * compressor.converter.outer(F.gelu(compressor.converter.inner(rms(last))))
        anchors = [max(range(b.start, b.stop), key=lambda i: (segment.salience[i], i)) for b in blocks]
        if config.form == "states":
            return words if len(blocks) == length else state_slots(model, segment, blocks, anchors, converted)
        return converted if config.form == "plain" else converted + words[anchors]

    if config.form == "selected":
        memory = stock.norm(outputs[len(compressor.model.layers) - 1])[sink + length :]
        return selected_cells(compressor.selector, stock, [x[sink : sink + length] for x in inputs], memory, segment)

    layers = []
    for layer, writer, x in zip(stock.layers, compressor.writers, inputs, strict=True):
        context, memory = x[sink : sink + length], x[sink + length :]
        keys, values = states_of(layer.self_attn, context)
        scores = rms(context) @ writer.score.T + salience[:, None] * writer.salience_weight
        codes, pair = writer.down(rms(memory)).chunk(2, -1), []
        for kind, (states, up) in enumerate([(keys, writer.key_up), (values, writer.value_up)]):
            pooled = torch.stack([(scores[b].softmax(0)[..., None] * states[b]).sum(0) for b in blocks])
            pair.append(((1 + writer.gain[:, kind]) * pooled + up(codes[kind]).view_as(pooled)).transpose(0, 1))
        layers.append(torch.stack(pair))
    return torch.stack(layers)


def layer_inputs(model, embeddings):
    """(layers, tokens, hidden), after the sink."""
    inputs = torch.cat([model.embed(model.layout.sink), embeddings])[None]
    states = eager_copy(model.decoder)(inputs_embeds=inputs, output_hidden_states=True).hidden_states
    return torch.cat(states[:-1])[model.compressor.read_layers, len(model.layout.sink) :]


def state_slots(model, segment, blocks, anchors, converted):
    writer, states = model.compressor, layer_inputs(model, model.embed(segment.ids.tolist()))
    middle, length, size = writer.middle, len(segment.ids), lambda x: x.square().mean(-1, keepdim=True).sqrt()
    centred = rms(states) - rms(states).mean(1, keepdim=True)
    standard = centred / ((centred.square().sum(1, keepdim=True) + 2) / (length + 4)).sqrt()
    sizes = size(states[middle, anchors])
    start = sizes * (rms(states[middle, anchors]) + 0.3 * standard[0, anchors])
    for _ in range(2):
        made = layer_inputs(model, start)[middle:]
        start = start + 0.6 * (rms(states[middle:, anchors]) * size(made) - made).mean(0)
    rows, nothing = [], torch.zeros(states.shape[-1])
    for block, anchor in zip(blocks, anchors, strict=True):
        weights = (torch.tensor(segment.salience[block]) / 2).softmax(0)
        pooled = weights @ standard[:, block] / weights.norm()
        mixed = [(mix * x).sum(0) for mix, x in zip(writer.mixes, [*[standard[:, anchor]] * 2, pooled], strict=True)]
        dropped = {at: standard[0, at] for at in range(length) if at not in anchors}
        own = [x for at, x in dropped.items() if block.start <= at < block.stop] or [nothing]
        rows.append(
            torch.cat([*mixed, *(dropped.get(anchor + at, nothing) for at in (-2, -1, 1)), sum(own) / len(own) ** 0.5])
        )
    return start * (1 + writer.gain) + sizes * (
        0.08 * (torch.stack(rows) @ writer.direct.T + writer.shift) + 0.5 * converted
    )


def mismatch(model, memories):
    """(layers, slots): the squared distance of joined memories' states from their targets."""
    made = rms(layer_inputs(model, torch.cat([memory.slots for memory in memories]))[model.compressor.middle :])
    wanted, spreads = torch.cat([memory.targets for memory in memories], dim=-2)
    return ((made - wanted) / spreads).square().mean(-1)


def states_of(attention, x):
    """Keys free of position, and values: each (tokens, heads, head size)."""
    projections = attention.k_proj, attention.v_proj
    keys, values = (F.linear(x, p.weight, p.bias).view(len(x), -1, attention.head_dim) for p in projections)
    return getattr(attention, "k_norm", torch.nn.Identity())(keys), values


def selected_cells(selector, stock, inputs, memory, segment):
    layers, heads = selector.head_score.shape
    length, z = len(segment.ids), [0, *((segment.salience - 5) / 4).tolist(), 0]
    ratio, memory = length / segment.slots, rms(memory).repeat_interleave(torch.tensor(segment.edges).diff(), dim=0)
    features = torch.tensor(
        [[z[t + 1], z[t], z[t + 2], math.exp(-(length - 1 - t) / 4), math.exp(-t / 2)] for t in range(length)]
    )
    cells = {}
    for layer, x in enumerate(map(rms, inputs)):
        states = torch.stack(states_of(stock.layers[layer].self_attn, inputs[layer]), dim=2)
        codes = x @ selector.token_down[layer].T + memory @ selector.memory_down[layer].T
        corrections = (codes @ selector.up[layer]).view_as(states)
        for head in range(heads):
            owner, by_states = layer * heads + head, x @ selector.token_score[layer, head]
            by_states = by_states + memory @ selector.memory_score[layer, head]
            scores = features @ (selector.feature_score[layer, head] + selector.shared_score)
            scores = scores + selector.head_score[layer, head] + by_states - by_states.mean()
            for t, state in enumerate(states[:, head]):
                size = torch.stack([torch.tensor(1.0), state[1].square().mean().sqrt()])[:, None]
                change = selector.scale[owner] * state + size * (corrections[t, head] + selector.shift[owner])
                cells[t, owner] = scores[t].item(), state + math.log(ratio, 4) * change
    kept = sorted(sorted(cells, key=lambda cell: (-cells[cell][0], cell))[: segment.slots * layers * heads])
    slots = torch.stack([cells[cell][1] for cell in kept]).unflatten(0, (-1, layers, heads)).permute(1, 3, 2, 0, 4)
    return slots, [owner for _, owner in kept], [segment.first_slot + (t + 0.5) / ratio - 0.5 for t, _ in kept]


@functools.cache
def eager_copy(decoder):
    decoder = copy.deepcopy(decoder)
    decoder.set_attn_implementation("eager")
    return decoder


def logits(model, parts):
    """The stock decoder reads the parts one after another. Returns the last part's logits.

    Every head's cache holds every cell of a kv memory, under a mask that hides those of other heads.
    """
    decoder, cache, at = eager_copy(model.decoder), DynamicCache(), 0
    heads, config = decoder.config.num_key_value_heads, decoder.config
    bias = torch.zeros(config.num_hidden_layers, heads, 0)

    def mask(attention, args, kwargs):
        width = kwargs["hidden_states"].shape[1]
        causal = torch.full((heads, width, width), -torch.inf).triu(1)
        own = torch.cat([bias[attention.layer_idx][:, None].expand(-1, width, -1), causal], dim=-1)
        return args, {**kwargs, "attention_mask": own.repeat_interleave(config.num_attention_heads // heads, 0)[None]}

    hooks = [layer.self_attn.register_forward_pre_hook(mask, with_kwargs=True) for layer in decoder.model.layers]
    for part in parts:
        if isinstance(part, Memory) and part.carrier == "kv":
            routes = part.full_routes()
            keys, values = (x.flatten(0, 2).expand(1, heads, -1, -1) for x in (part.keys, part.values))
            cos, sin = decoder.model.rotary_emb(keys, at + routes.places.flatten()[None])
            turned = apply_rotary_pos_emb(keys, keys, cos, sin)[1] / decoder.model.rotary_emb.attention_scaling
            for layer in range(len(bias)):
                cache.update(turned, values, layer)
            is_own = routes.owners.flatten() == torch.arange(len(bias) * heads).view(-1, heads, 1)
            new = torch.where(is_own, 0.0 if routes.gates is None else routes.gates.flatten(), -torch.inf)
        else:
            embeddings = part.embeddings if isinstance(part, Memory) else model.embed(part)
            positions = torch.arange(at, at + len(part))[None]
            output = decoder(inputs_embeds=embeddings[None], position_ids=positions, cache=cache).logits[0]
            new = torch.zeros(len(bias), heads, len(part))
        bias, at = torch.cat([bias, new], dim=-1), at + len(part)
    for hook in hooks:
        hook.remove()
    return output


def greedy(model, parts, count):
    new = []
    while len(new) < count and not model.stop_ids & set(new):
        new.append(int(logits(model, [*parts[:-1], parts[-1] + new])[-1].argmax()))
    return new
