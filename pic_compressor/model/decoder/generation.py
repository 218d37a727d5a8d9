"""Settings for the stock `generate`, through which all decoding goes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, StopStringCriteria

from ..inputs.layout import Layout, Part
from .branches import Tree, open_trees
from .drafting import Drafter
from .insertions import Memories, cache_for, count_positions, pad_left, unpad
from .last_stem import reusing_stem
from .passes import compiling_unless
from .sampling_loop import SamplingLoop

if TYPE_CHECKING:
    from ..causal_lm import PicCausalLM

DEFAULT_NEW_TOKENS = 20  # that of transformers
# What would make a decoder's own generation config choose another token than the likeliest, and the values that do not.
GREEDY: dict[str, Any] = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": None,
    "bad_words_ids": None,
    "sequence_bias": None,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "stop_strings": None,
}
# These need the decoder's own attention and cache.
DECODER_OPTIONS = ("position_ids", "output_attentions", "cache_implementation", "past_key_values")
# These need one of transformers' own loops, as beams do.
STOCK_LOOP_OPTIONS = (
    *("assistant_model", "assistant_early_exit", "is_assistant", "prompt_lookup_num_tokens", "use_mtp"),
    *("constraints", "custom_generate", "dola_layers", "force_words_ids", "penalty_alpha"),
    *("output_attentions", "output_hidden_states", "prefill_chunk_size", "synced_gpus", "token_healing"),
)

Draft = bool | str | Sequence[str]  # whether to draft, or texts to draft from beside those that are read


@contextmanager
def decoding(model: "PicCausalLM", options: dict[str, Any]) -> Iterator[None]:
    """Around a whole call, which looks at the weights once, and may ask that nothing be compiled."""
    with model.reader.refreshed(), compiling_unless(setting(model.generation_config, options, "disable_compile")):
        yield


def prepare_call(
    model: "PicCausalLM",
    input_ids: Tensor | None,
    mask: Tensor | None,
    memory: Memories,
    cache: Any,
    options: dict[str, Any],
) -> dict[str, Any]:
    """The stock `generate`'s keyword arguments, with a cache that holds the memory, and the mask of the prompts."""
    chosen = partial(setting, model.generation_config, options)
    inputs = input_ids if options.get("inputs_embeds") is None else options["inputs_embeds"]
    if inputs is None:
        raise ValueError("generate() needs input_ids.")
    if mask is None:
        is_plain = chosen("pad_token_id") in (None, *model.stop_ids) or inputs.is_floating_point()
        mask = torch.ones(inputs.shape[:2], device=inputs.device) if is_plain else inputs != chosen("pad_token_id")
    read = 0 if cache is None else cache.get_seq_length()
    unread = unpad(inputs[:, read:], mask[:, read:].bool().tolist())
    new_tokens = count_new_tokens(model.generation_config, options, inputs.shape[1])
    # A decoder's own config often gives its window as the length. That is a limit, and no request.
    lengths = ("max_new_tokens", "max_length")
    is_requested = any(setting(options.get("generation_config"), options, name) is not None for name in lengths)
    is_limit = not is_requested and any(chosen(name) is not None for name in lengths)
    cache = cache_for(model.reader, memory, cache, unread, 1 if is_limit else new_tokens)
    if new_tokens > (room := model.window - count_positions(model.reader, cache, unread)):
        new_tokens, options = room, {**options, "max_new_tokens": room}
    for row, count in zip(cache.rows, map(len, unread), strict=True):
        if row.tokens + count <= max([row.tokens, *(at for at, _ in row.insertions)]):
            if read:
                raise ValueError("The cache has read all of these ids already. To go on from it twice, deepcopy it.")
            raise ValueError("The prompt is empty: at least one token must follow the last memory.")
    if (copies := max(chosen("num_beams") or 1, chosen("num_return_sequences") or 1)) > 1:
        with torch.no_grad():
            model.reader.read(cache, [[] for _ in cache.rows], keep=0)  # what comes before the prompt, once
        cache.batch_repeat_interleave(copies)
    needed = {"use_cache": True, "cache_implementation": None}
    changes: dict[str, Any] = {name: value for name, value in needed.items() if chosen(name) not in (None, value)}
    if stop_strings := chosen("stop_strings"):  # generate() keeps the tokenizer from a custom loop's criteria
        criterion = StopStringCriteria(options.get("tokenizer") or model.tokenizer, stop_strings)
        changes |= {"stop_strings": None, "stopping_criteria": [criterion, *(options.get("stopping_criteria") or ())]}
    return {**options, **changes, "attention_mask": mask.long(), "cache": cache}


def run_generate(
    model: "PicCausalLM",
    input_ids: Tensor | None,
    call: dict[str, Any],
    sources: Sequence[Sequence[list[int]]],
    is_kept: bool = False,
    is_quoting: bool = False,
) -> Any:
    """The stock `generate` on a prepared `call`, in `SamplingLoop` where that can serve it.

    Args:
        sources: for each prompt, the ids from which its reply is drafted; or nothing, for no drafts.
        is_kept: the caller may go on from the cache.
    """
    chosen = partial(setting, model.generation_config, call)
    is_wrapped = model._forward_hooks or model._forward_pre_hooks or "forward" in vars(model)
    if (chosen("num_beams") or 1) == 1 and not (is_wrapped or any(map(chosen, STOCK_LOOP_OPTIONS))):
        drafters = [Drafter(ids, is_quoting) for ids in sources for _ in range(chosen("num_return_sequences") or 1)]
        loop = SamplingLoop(drafters, call.get("streamer"), is_kept or bool(chosen("return_dict_in_generate")))
        call = {**call, "custom_generate": loop}
    return GenerationMixin.generate(model, input_ids, **call)


def draft_sources(layout: Layout, draft: Draft, rows: Sequence[Sequence[list[int]]]) -> list[list[list[int]]]:
    """For each row, the texts of `draft` and then the ids that it has read. Nothing, if `draft` is False."""
    if draft is False:
        return []
    texts = list(map(layout.ids, [] if draft is True else [draft] if isinstance(draft, str) else draft))
    return [[*texts, *row] for row in rows]


@torch.no_grad()
def continue_batch(
    model: "PicCausalLM",
    contexts: Sequence[Sequence[Part]],
    trees: Sequence[Tree],
    options: dict[str, Any],
    is_quoting: bool = False,
) -> list[list[int]]:
    """The tokens that follow each branch, up to a stop token; greedily, unless `options` say otherwise."""
    if asked := options.get("generation_config"):  # generate() would warn of a config beside other settings
        limit = token_limit(options["max_new_tokens"], options)
        fields = {name: value for name, value in asked.to_diff_dict().items() if name != "transformers_version"}
        options = {**fields, **options, "generation_config": None, "max_new_tokens": limit}
    options = greedy_unless_asked(model.generation_config, options)
    chosen = partial(setting, model.generation_config, options)
    if (chosen("num_return_sequences") or 1) > 1 or options.get("return_dict_in_generate"):
        raise ValueError("An answer is one text. For several, or for scores, call generate().")
    read = [
        [[token for token in branch if token < model.rebuild_id], *(x for x in parts if isinstance(x, list)), []]
        for parts, tree in zip(contexts, trees, strict=True)
        for branch in tree.branches
    ]
    sources = draft_sources(model.layout, options.pop("draft", True), read)
    cache, prompts = open_trees(model.reader, model.embed, contexts, trees)
    (embeddings, mask), stops = pad_left(prompts), stop_tokens(model, options)
    options |= {"eos_token_id": sorted(stops) or None, "pad_token_id": min(stops, default=0)}
    options |= {"inputs_embeds": embeddings, "return_dict_in_generate": False}
    with reusing_stem(model.reader, cache):
        call = prepare_call(model, None, mask, None, cache, options)
        rows = run_generate(model, None, call, sources, is_quoting=is_quoting).tolist()
    return [list(takewhile(lambda token: token not in stops, row)) for row in rows]


def stop_tokens(model: "PicCausalLM", options: dict[str, Any]) -> set[int]:
    given = setting(model.generation_config, options, "eos_token_id")
    return model.stop_ids | set(torch.tensor([] if given is None else given).flatten().tolist())


def token_limit(max_new_tokens: int, options: dict[str, Any]) -> int:
    """The call's own generation config may lower the limit of an answer."""
    return min(max_new_tokens, getattr(options.get("generation_config"), "max_new_tokens", None) or max_new_tokens)


def count_beams(options: dict[str, Any]) -> int:
    """Of an answer, which is greedy unless the call asks for more."""
    return options.get("num_beams") or getattr(options.get("generation_config"), "num_beams", None) or 1


def setting(config: GenerationConfig | None, options: dict[str, Any], name: str) -> Any:
    """A generation setting: from the call, from its generation config, or from `config`, in that order."""
    values = [options.get(name), *(getattr(x, name, None) for x in (options.get("generation_config"), config))]
    return next((value for value in values if value is not None), None)


def count_new_tokens(config: GenerationConfig, options: dict[str, Any], prompt_width: int) -> int:
    """`max_length` measures the returned ids, which hold no memory."""
    if (count := setting(config, options, "max_new_tokens")) is not None:
        return count
    total = setting(config, options, "max_length")
    return DEFAULT_NEW_TOKENS if total is None else max(total - prompt_width, 0)


def greedy_unless_asked(config: GenerationConfig, options: dict[str, Any]) -> dict[str, Any]:
    """`options`, with whatever in the decoder's `config` would steer the choice of tokens turned off."""
    asked = options.get("generation_config")
    steering = [name for name, value in GREEDY.items() if getattr(config, name, None) not in (None, value)]
    return {name: GREEDY[name] for name in steering if getattr(asked, name, None) is None} | options
