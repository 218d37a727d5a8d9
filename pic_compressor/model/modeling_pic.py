"""`PicCompressorModel`: compress a text, and let the frozen decoder answer from its memory."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

import torch
from torch import Tensor
from transformers import BatchFeature
from transformers.modeling_outputs import CausalLMOutput

from .branches import Tree, greedy, read_trees
from .generation import generate, length_options, setting, to_inputs, to_rows
from .layout import INSTRUCTION, QUESTION_LEAD
from .losses import token_losses
from .memory import Memory
from .reader import TRUNK, Part
from .segments import Tokens, count_slots
from .window import check_window
from .writing import PicWritingModel, batches

Context = str | Memory | Sequence[str | Tokens | Memory] | None

ASK_BATCH_POSITIONS = 4096
IGNORE = -100


class PicCompressorModel(PicWritingModel):
    """A trained compressor, and the frozen `decoder` that reads what it writes."""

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
        rows = [[self.layout.sink, *self.context_parts(context)] for context in contexts]
        self.check_trees(rows, trees, max_new_tokens)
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

    def context_parts(self, context: Context) -> list[Part]:
        items = [] if context is None else context if isinstance(context, list | tuple) else [context]
        merged: list[Any] = []
        for item in items:
            if isinstance(item, str) and merged and isinstance(merged[-1], str):
                merged[-1] += "\n\n" + item
            else:
                merged.append(item)
        return self.layout.parts(merged)

    def check_trees(self, rows: Sequence[Sequence[Part]], trees: Sequence[Tree], new_tokens: int) -> None:
        self.check_memories(rows)
        for (sink, *context), tree in zip(rows, trees, strict=True):
            check_window(self.window, context, len(sink) + len(tree.stem) + max(map(len, tree.branches)) + new_tokens)

    def check_memories(self, rows: Sequence[Sequence[Part]]) -> None:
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
        self.check_memories(rows)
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
        context: Sequence[Sequence[str | Tokens]],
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

    def _training_contexts(self, context: Sequence[Sequence[str | Tokens]], ratios: Sequence[float]) -> list[Context]:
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
        rows = [[self.layout.sink, *self.context_parts(context)] for context in contexts]
        self.check_trees(rows, trees, 0)
        hidden, _, tips = read_trees(self.reader, self.embed, self.reader.read(rows), trees)
        index, targets = torch.cat([torch.arange(tip.states.start, tip.states.stop) for tip in tips]), torch.cat(wanted)
        return hidden[index[targets != IGNORE]], targets[targets != IGNORE].to(self.device)
