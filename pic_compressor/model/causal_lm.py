"""The PIC model as a causal language model: `forward` and `generate`, which read memories beside their ids."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, GenerationMixin, PreTrainedTokenizerBase
from transformers.modeling_outputs import CausalLMOutputWithPast

from .attention.cache import MemoryCache
from .decoder.branches import Tree, tree_batches
from .decoder.generation import (
    DECODER_OPTIONS,
    Draft,
    continue_batch,
    decoding,
    draft_sources,
    prepare_call,
    run_generate,
)
from .decoder.insertions import Memories, cache_for, repad, unpad
from .focus import focus_rows
from .inputs.layout import Part
from .inputs.segments import Tokens
from .pretrained import PicPreTrainedModel


class PicCausalLM(PicPreTrainedModel, GenerationMixin):
    """A base of `PicCompressorModel`, which makes its tokenizer and its learned embeddings."""

    tokenizer: PreTrainedTokenizerBase
    rebuild_token: nn.Parameter
    prompt: nn.Parameter

    @property
    def stop_ids(self) -> set[int]:
        ids = self.generation_config.eos_token_id
        return {*(ids if isinstance(ids, list) else [ids]), self.tokenizer.eos_token_id} - {None}

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        memory: Memories = None,
        cache: Cache | None = None,
        labels: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        num_items_in_batch: Tensor | int | None = None,
        context: Sequence[Sequence[str | Tokens]] | None = None,
        ratio: Sequence[float] = (),
        distill: Sequence[bool] = (),
        branch_ids: Tensor | None = None,
        objective: Callable[..., Tensor] | None = None,
        **decoder_options: Any,
    ) -> CausalLMOutputWithPast | tuple[Any, ...]:
        """Logits for `input_ids`, as from any causal model, with a loss if there are `labels`, and a cache.

        Args:
            memory: read where the first user's turn opens, or before a plain prompt: one for all rows, or a list
                with one or None for each. `prepare_inputs` gives one that stands amid the ids.
            cache: that of an earlier call, to go on from. It holds the memory.
            context, ratio, distill, branch_ids, objective: from `PicCollator`, for training. Only a loss is returned.

        Example:
            >>> loss = model(input_ids, memory=memory, labels=input_ids).loss
        """
        if context is not None:
            if objective is None:
                raise TypeError("context is for training batches. To read a memory, pass it as memory=.")
            losses = objective(self, context, ratio, distill, input_ids, branch_ids, labels)
            count = len(losses) if num_items_in_batch is None else num_items_in_batch
            return CausalLMOutputWithPast(loss=losses.sum() / count)
        inputs = inputs_embeds if input_ids is None else input_ids
        if inputs is None or (input_ids is not None and inputs_embeds is not None):
            raise ValueError("Give either input_ids or inputs_embeds.")
        if isinstance(logits_to_keep, Tensor) or (attention_mask is not None and attention_mask.dim() != 2):
            raise ValueError("The PIC model takes a number as logits_to_keep, and an attention_mask of two dimensions.")
        decoder_options.pop("token_type_ids", None)  # some tokenizers give them, and no decoder reads them
        if unknown := [name for name, value in decoder_options.items() if value is not None and value is not False]:
            raise TypeError(f"The PIC model takes no {unknown[0]}. For text alone, model.decoder may.")
        width = inputs.shape[1]
        real = [[True] * width] * len(inputs) if attention_mask is None else attention_mask[:, -width:].bool().tolist()
        cache = cache_for(self.reader, memory, cache, unpad(inputs, real))
        real = [[False] * width if row.is_finished else flags for row, flags in zip(cache.rows, real, strict=True)]

        keep, states = width if output_hidden_states else min(logits_to_keep or width, width), []
        observe = (lambda layer, hidden, normalised: states.append(hidden)) if output_hidden_states else None
        hidden = self.reader.read(cache, unpad(inputs, real), keep, observe)
        cache.length += width
        output = CausalLMOutputWithPast(logits=repad(self.reader.logits(hidden), real, keep)[:, -logits_to_keep:])
        if labels is not None:
            loss = self.decoder.loss_function(output.logits, labels, self.config.vocab_size, num_items_in_batch)
            output = CausalLMOutputWithPast(loss=loss, logits=output.logits)
        if use_cache is not False:
            output["cache"] = cache
        if output_hidden_states:
            output["hidden_states"] = tuple(repad(layer, real, keep).clone() for layer in (*states, hidden))
        return output.to_tuple() if return_dict is False else output

    def generate(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        memory: Memories = None,
        focus: bool | str = False,
        draft: Draft = True,
        **options: Any,
    ) -> Any:
        """The stock `generate`, with its sampling, beams and streamers. It returns the prompt and the new tokens.

        Args:
            memory: as for the model itself.
            focus: of long memories, read only the parts that each row's prompt needs, or that this question needs.
            draft: on a CPU, a reply that copies its prompt is written several tokens a pass, and stays the same.
                Give the texts of the memories to speed up copying from those too. False turns it off.
            options: those of transformers. To go on, pass an earlier output's `sequences` and its `cache`.

        Example:
            >>> out = model.generate(input_ids, memory=memory, return_dict_in_generate=True)
            >>> longer = model.generate(out.sequences, cache=out.cache)
        """
        input_ids, cache = options.pop("inputs", input_ids), options.pop("cache", None)
        needs_decoder = cache is not None or any(options.get(name) is not None for name in DECODER_OPTIONS)
        if needs_decoder and memory is None and not isinstance(cache, MemoryCache):
            return self.decoder.generate(input_ids, attention_mask=attention_mask, cache=cache, **options)
        with decoding(self, options):
            if focus and memory is not None:
                inputs = options.get("inputs_embeds") if input_ids is None else input_ids
                memory = focus_rows(self.reader, self.config.focus_heads, inputs, attention_mask, memory, focus)
            call = prepare_call(self, input_ids, attention_mask, memory, cache, options)
            real = call["attention_mask"].bool().tolist()
            prompts: list[Any] = unpad(input_ids, real) if options.get("inputs_embeds") is None else [[] for _ in real]
            sources = draft_sources(self.layout, draft, [[prompt] for prompt in prompts])
            return run_generate(self, input_ids, call, sources, is_kept=cache is not None)

    @property
    def rebuild_id(self) -> int:
        """Ids past the vocabulary stand for learned embeddings: the paper's <AE>, then the task prompt."""
        return self.config.vocab_size

    def embed(self, ids: list[int]) -> Tensor:
        tokens = self.reader.tensor(ids)
        words = self.reader.embed(tokens.clamp(max=self.rebuild_id - 1))
        if max(ids, default=0) < self.rebuild_id:
            return words
        # An unused <AE> gets no gradient, so that training on questions leaves it as it is.
        rebuild = self.rebuild_token if self.rebuild_id in ids else self.rebuild_token.detach()
        learned = torch.cat([rebuild, self.prompt]).to(words)[(tokens - self.rebuild_id).clamp(min=0)]
        return torch.where(tokens[:, None] < self.rebuild_id, words, learned)

    def continue_trees(
        self, contexts: Sequence[Sequence[Part]], trees: Sequence[Tree], max_new_tokens: int, **options: Any
    ) -> list[list[int]]:
        """What the decoder writes after each branch, up to a stop token; greedily, unless `options` say otherwise."""
        options["max_new_tokens"] = max_new_tokens
        with decoding(self, options):
            batches = tree_batches(self.reader, contexts, trees, max_new_tokens)
            return [ids for batch in batches for ids in continue_batch(self, contexts[batch], trees[batch], options)]
