"""`PicCompressorModel`: compress a text, and let the frozen decoder answer from its memory."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, overload

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import BatchFeature
from transformers.modeling_outputs import CausalLMOutput

from .blocks import Segment, Tokens, block_spans, count_slots, cut
from .branches import Tree, greedy, read_trees
from .carriers import SegmentBatch
from .generation import generate, length_options, setting, to_inputs, to_rows
from .layout import INSTRUCTION, QUESTION_LEAD
from .losses import token_losses
from .memory import Memory
from .pretrained import PicPreTrainedModel
from .reader import TRUNK, Part
from .salience import token_salience
from .window import check_window

Context = str | Memory | Sequence[str | Memory] | None

CPU_BATCH_TOKENS = 1024
ACCELERATOR_BATCH_TOKENS = 8192
ASK_BATCH_POSITIONS = 4096
IGNORE = -100


class PicCompressorModel(PicPreTrainedModel):
    """A trained compressor, and the frozen `decoder` that reads what it writes."""

    @overload
    def compress(self, text: str, ratio: float | None = ..., slots: int | None = ...) -> Memory: ...
    @overload
    def compress(self, text: list[str], ratio: float | None = ..., slots: int | None = ...) -> list[Memory]: ...
    @torch.no_grad()
    def compress(
        self, text: str | list[str], ratio: float | None = None, slots: int | None = None
    ) -> Memory | list[Memory]:
        """A memory of ⌈tokens / ratio⌉ slots, or of `slots` (one for each token at most). A list gives a list."""
        if ratio is not None and slots is not None:
            raise ValueError("Give a ratio or a number of slots, not both.")
        is_list = isinstance(text, list | tuple)
        ratio = self.config.ratio if ratio is None else ratio
        texts = [self.source_layout.tokenize(one) for one in (text if is_list else [text])]  # type: ignore[arg-type]
        memories = self.write(texts, [count_slots(len(tokens.ids), ratio, slots) for tokens in texts])
        return memories if is_list else memories[0]

    def write(self, texts: Sequence[Tokens], slots: Sequence[int]) -> list[Memory]:
        """`compress` for tokenised texts, with gradients."""
        if not texts:
            return []
        cuts = [self._cut(tokens, count) for tokens, count in zip(texts, slots, strict=True)]
        limit = CPU_BATCH_TOKENS if self.device.type == "cpu" else ACCELERATOR_BATCH_TOKENS
        segments = [segment for segments in cuts for segment in segments]
        pieces: Any = None
        salience, done = [], 0
        groups = batches([len(segment.ids) for segment in segments], limit)
        for group in tqdm(groups, desc="Compressing", delay=3, leave=False, disable=self.training or None):
            batch = SegmentBatch(segments[group], self.device)
            written = self.compressor(batch)
            if self.config.carrier == "embeddings" and self.config.form == "corrected":
                written = written + self._anchors(batch)
            if pieces is None:
                pieces = written.new_empty(*written.shape[:-2], sum(slots), written.shape[-1], dtype=self.decoder.dtype)
            pieces[..., done : done + len(batch.ranks), :] = written
            salience.append(batch.block_max(batch.salience).cpu())
            done += len(batch.ranks)
        identity = self.decoder_name, self.fingerprint
        # Copies, so that one memory does not keep its whole batch alive.
        pieces = [pieces] if len(texts) == 1 else [own.clone() for own in pieces.split(list(slots), dim=-2)]
        return [
            Memory(own, weights, block_spans(tokens, own_cut), len(tokens.ids), *identity)
            for own, weights, tokens, own_cut in zip(
                pieces, torch.cat(salience).split(list(slots)), texts, cuts, strict=True
            )
        ]

    def _cut(self, tokens: Tokens, slots: int) -> list[Segment]:
        if not tokens.ids or not tokens.text.strip():
            raise ValueError("The text is empty: there is nothing to compress.")
        rarity = self.compressor.rarity[tokens.ids].float().cpu().numpy()
        segments = cut(tokens, token_salience(tokens, rarity), slots, self.config.segment_size, self.config.blocks)
        room = self.compressor.reader.model.config.max_position_embeddings - len(self.source_layout.sink)
        if (longest := max(len(segment.ids) for segment in segments)) > room:
            raise ValueError(
                f"With {slots} slots, {longest:,} tokens would be read at once, and the compressor's window holds "
                f"{room:,}. Use more slots or a lower ratio."
            )
        return segments

    def _anchors(self, batch: SegmentBatch) -> Tensor:
        """The decoder's embedding of each block's most salient token; the last of them, where several tie."""
        is_best = batch.salience == batch.block_max(batch.salience)[batch.slot_of_token]
        ids = batch.ids[batch.block_max(torch.arange(len(is_best), device=self.device) * is_best)]
        if self.source_layout.identity != self.layout.identity:
            words = [self.source_layout.text([token]) for token in ids.tolist()]
            ids = self.reader.tensor([(self.layout.ids(word) or self.layout.sink)[-1] for word in words])
        return self.reader.embed(ids)

    def load_memory(self, path: str | PathLike[str]) -> Memory:
        """Read a memory that `Memory.save` wrote. One made for another decoder is refused."""
        memory = Memory.load(path)
        memory.check_decoder(self.decoder_name, self.fingerprint)
        return memory.to(self.device)

    def ask(
        self, question: str, context: Context = None, max_new_tokens: int = 32, instruction: str | None = None
    ) -> str:
        """Answer greedily from a memory, a text, a list that mixes both, or nothing.

        The checkpoint's task prompt asks for a short span of the text. An `instruction` is read in its place.
        """
        if isinstance(context, str) and not context.strip():
            raise ValueError("The text is empty. To ask without a context, pass None.")
        return self.ask_many([[question]], [context], max_new_tokens, instruction)[0][0]

    @torch.no_grad()
    def ask_many(
        self,
        questions: Sequence[Sequence[str]],
        contexts: Sequence[Context],
        max_new_tokens: int = 32,
        instruction: str | None = None,
    ) -> list[list[str]]:
        """`ask` every one of `questions[i]` about `contexts[i]`, in batches, reading each context once."""
        if max_new_tokens < 1:
            raise ValueError(f"max_new_tokens must be at least 1, not {max_new_tokens}.")
        if not all(asked and not isinstance(asked, str) for asked in questions):
            raise ValueError("Each context needs a list of at least one question.")
        trees = [self.question_tree(asked, instruction) for asked in questions]
        rows = [[self.layout.sink, *self._context_parts(context)] for context in contexts]
        self._check_trees(rows, trees, max_new_tokens)
        sizes = [sum(map(len, [*row, *tree.branches])) for row, tree in zip(rows, trees, strict=True)]
        answers: list[list[int]] = []
        for group in batches(sizes, ASK_BATCH_POSITIONS):
            past = self.reader.read(rows[group])
            answers += greedy(self.reader, self.embed, past, trees[group], self.stop_ids, max_new_tokens)
        texts = (self.layout.text(answer).strip() for answer in answers)
        return [[next(texts) for _ in asked] for asked in questions]

    def question_tree(self, questions: Sequence[str], instruction: str | None = None) -> Tree:
        """What follows a context: the prompt, then each question up to where its answer starts."""
        prompt, lead = self.layout.ids(INSTRUCTION if instruction is None else "\n" + instruction), []
        if instruction is None and self.config.prompt_length:
            learned = [self.rebuild_id + 1 + i for i in range(self.config.prompt_length)]
            split = len(learned) - self.config.lead_length
            prompt, lead = learned[:split], learned[split:]
        return Tree(prompt + self.layout.ids(QUESTION_LEAD), [self.layout.question(q) + lead for q in questions])

    def _context_parts(self, context: Context) -> list[Part]:
        items = [] if context is None else context if isinstance(context, list | tuple) else [context]
        merged: list[Any] = []
        for item in items:
            if isinstance(item, str) and merged and isinstance(merged[-1], str):
                merged[-1] += "\n\n" + item
            else:
                merged.append(item)
        return self.layout.parts(merged)

    def _check_trees(self, rows: Sequence[Sequence[Part]], trees: Sequence[Tree], new_tokens: int) -> None:
        self._check_decoder(rows)
        for (sink, *context), tree in zip(rows, trees, strict=True):
            check_window(self.window, context, len(sink) + len(tree.stem) + max(map(len, tree.branches)) + new_tokens)

    def _check_decoder(self, rows: Sequence[Sequence[Part]]) -> None:
        if memories := [part for row in rows for part in row if isinstance(part, Memory)]:
            identity = self.decoder_name, self.fingerprint
            for memory in memories:
                memory.check_decoder(*identity)

    def prepare_inputs(
        self, messages: Sequence[Any], add_generation_prompt: bool = True, **template_options: Any
    ) -> BatchFeature:
        """Inputs for `generate` from a chat, or a list of chats, whose contents may hold `Memory` parts."""
        chats = [messages] if not messages or isinstance(messages[0], Mapping) else messages
        rows = [self.layout.chat(c, add_generation_prompt=add_generation_prompt, **template_options) for c in chats]
        return to_inputs(self.reader, rows, self.tokenizer.pad_token_id or 0)

    def generate(
        self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, memory: Any = None, **options: Any
    ) -> Any:
        """The decoder's `generate`, reading the sink, `memory`, then `input_ids`. Returns the prompt and new tokens."""
        input_ids = options.pop("inputs", None) if input_ids is None else input_ids
        if input_ids is None:
            raise ValueError("generate() needs input_ids.")
        if attention_mask is None:
            pad = setting(self.reader, options, "pad_token_id")
            is_plain = pad is None or pad in self.stop_ids
            attention_mask = torch.ones_like(input_ids) if is_plain else (input_ids != pad).long()
        rows = to_rows(self.layout.sink, input_ids, attention_mask, memory)
        self._check_decoder(rows)
        lengths = length_options(self.reader, options, input_ids.shape[1])
        for row in rows:
            context = [part for part in row if isinstance(part, Memory)] or row
            rest = sum(map(len, row)) - sum(map(len, context))
            check_window(self.window, context, rest + lengths["max_new_tokens"])
        if all(len(row) == 1 for row in rows):
            return self.decoder.generate(input_ids=input_ids, attention_mask=attention_mask, **options)
        return generate(self.reader, rows, input_ids, {**options, **lengths})

    def forward(
        self,
        context: Sequence[Sequence[str]],
        input_ids: Tensor,
        branch_ids: Tensor,
        labels: Tensor,
        ratio: Sequence[float],
        distill: Sequence[bool],
        num_items_in_batch: Tensor | int | None = None,
        **kwargs: Any,
    ) -> CausalLMOutput:
        """The training loss of a batch from `PicCollator`.

        Row r reads the texts `context[r]`, each compressed at `ratio[r]` (0 reads them as text), then `input_ids[r]`:
        a stem (branch 0) and its branches. The loss at each labelled token is the cross-entropy or, where
        `distill[r]`, the divergence from the decoder reading the texts themselves.
        """
        contexts = self._training_contexts(context, ratio)
        losses = []
        for taught in (False, True):
            if rows := [row for row, flag in enumerate(distill) if flag == taught]:
                batch = input_ids[rows], branch_ids[rows], labels[rows]
                hidden, targets = self.predict([contexts[row] for row in rows], *batch)
                if taught:
                    with torch.no_grad():
                        targets, _ = self.predict([context[row] for row in rows], *batch)
                losses.append(token_losses(self.decoder.get_output_embeddings(), hidden, targets))
        each = torch.cat(losses)
        return CausalLMOutput(loss=each.sum() / (len(each) if num_items_in_batch is None else num_items_in_batch))

    def _training_contexts(self, context: Sequence[Sequence[str]], ratios: Sequence[float]) -> list[Context]:
        """Every row's texts are compressed together, so that gradients reach each of the joined memories."""
        rows = list(zip(context, ratios, strict=True))
        jobs = [(self.source_layout.tokenize(text), ratio) for texts, ratio in rows if ratio for text in texts]
        slots = [count_slots(len(tokens.ids), ratio, None) for tokens, ratio in jobs]
        memories = iter(self.write([tokens for tokens, _ in jobs], slots))
        return [[next(memories) for _ in texts] if ratio else texts for texts, ratio in rows]

    def predict(
        self, contexts: Sequence[Context], input_ids: Tensor, branch_ids: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The decoder's last state just before each labelled token, and those tokens."""
        trees, wanted = [], []
        for ids, numbers, row_labels in zip(input_ids.cpu(), branch_ids.cpu(), labels.cpu(), strict=True):
            members = [numbers == number for number in range(1, int(numbers.max()) + 1)]
            trees.append(Tree(ids[numbers == TRUNK].tolist(), [ids[member][:-1].tolist() for member in members]))
            wanted += [row_labels[member][1:] for member in members]
        rows = [[self.layout.sink, *self._context_parts(context)] for context in contexts]
        self._check_trees(rows, trees, 0)
        hidden, _, tips = read_trees(self.reader, self.embed, self.reader.read(rows), trees)
        index, targets = torch.cat([torch.arange(tip.states.start, tip.states.stop) for tip in tips]), torch.cat(wanted)
        return hidden[index[targets != IGNORE]], targets[targets != IGNORE].to(self.device)


def batches(sizes: Sequence[int], limit: int) -> list[slice]:
    """Consecutive runs whose sizes add up to at most `limit`; an item larger than that stands alone."""
    runs: list[slice] = []
    total = 0
    for index, size in enumerate(sizes):
        if not runs or total + size > limit:
            runs.append(slice(index, index))
            total = 0
        runs[-1] = slice(runs[-1].start, index + 1)
        total += size
    return runs
