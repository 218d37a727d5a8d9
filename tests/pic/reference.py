"""The method written the slow way, on the stock model: one dense mask over Z = [sink, X, M], and loops."""

import copy
from itertools import pairwise

import torch
from torch.nn import functional as F
from transformers import DynamicCache
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from pic_compressor import Memory
from pic_compressor.adapters import CompressorLinear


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
    """One segment's slots, laid out as in a `Memory`."""
    compressor, config, sink = model.compressor, model.config, len(model.layout.sink)
    stock = copy.deepcopy(model.decoder.model)
    stock.set_attn_implementation("eager")
    stock.layers = stock.layers[: len(compressor.reader.layers.layers)]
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
    inputs = []
    for layer in stock.layers:
        layer.input_layernorm.register_forward_hook(lambda _, x, y: inputs.append(y[0]))
    last = stock(
        inputs_embeds=torch.cat([stock.embed_tokens(torch.tensor(model.layout.sink)), words, tokens])[None],
        attention_mask=dense_mask(sink, segment.edges.tolist(), config.mask),
        position_ids=torch.tensor([[*range(sink + length), *(sink + place for place in places)]]).float(),
    ).last_hidden_state[0, sink + length :]

    if config.carrier == "embeddings":
        converted = 0.3 * compressor.converter.outer(F.gelu(compressor.converter.inner(rms(last))))
        anchors = [max(range(b.start, b.stop), key=lambda i: (segment.salience[i], i)) for b in blocks]
        return converted if config.form == "plain" else converted + words[anchors]

    layers = []
    for layer, writer, x in zip(stock.layers, compressor.writers, inputs, strict=True):
        attention, context, memory = layer.self_attn, x[sink : sink + length], x[sink + length :]
        projections = attention.k_proj, attention.v_proj
        keys, values = (F.linear(context, p.weight, p.bias).view(length, -1, attention.head_dim) for p in projections)
        keys = getattr(attention, "k_norm", torch.nn.Identity())(keys)
        scores = rms(context) @ writer.score.T + salience[:, None] * writer.salience_weight
        codes, pair = writer.down(rms(memory)).chunk(2, -1), []
        for kind, (states, up) in enumerate([(keys, writer.key_up), (values, writer.value_up)]):
            pooled = torch.stack([(scores[b].softmax(0)[..., None] * states[b]).sum(0) for b in blocks])
            pair.append(((1 + writer.gain[:, kind]) * pooled + up(codes[kind]).view_as(pooled)).transpose(0, 1))
        layers.append(torch.stack(pair))
    return torch.stack(layers)


def logits(model, parts):
    """The stock decoder reads the parts one after another. Returns the last part's logits."""
    decoder, cache, at = model.decoder, DynamicCache(), 0
    for part in parts:
        if isinstance(part, Memory) and part.carrier == "kv":
            cos, sin = decoder.model.rotary_emb(part.keys, torch.arange(at, at + len(part))[None])
            for layer, (keys, values) in enumerate(zip(part.keys, part.values, strict=True)):
                cache.update(apply_rotary_pos_emb(keys[None], keys[None], cos, sin)[1], values[None], layer)
        else:
            embeddings = part.embeddings if isinstance(part, Memory) else model.embed(part)
            output = decoder(inputs_embeds=embeddings[None], cache=cache).logits[0]
        at += len(part)
    return output


def greedy(model, parts, count):
    new = []
    while len(new) < count and not model.stop_ids & set(new):
        new.append(int(logits(model, [*parts[:-1], parts[-1] + new])[-1].argmax()))
    return new
