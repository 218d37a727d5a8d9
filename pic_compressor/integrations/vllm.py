"""Prompts that hold `embeddings` memories, as the one tensor that engines such as vLLM take."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..model.decoder.branches import embed_part
from ..model.memory.memory import Memory
from ..model.modeling_pic import Context, PicCompressorModel


@torch.no_grad()
def prompt_embeds(
    model: PicCompressorModel,
    prompt: str | Sequence[Mapping[str, Any]],
    context: Context = None,
    instruction: str | None = None,
) -> Tensor:
    """(positions, hidden) on the CPU, with the chat template applied, ready for the plain decoder to continue.

    A question, with its `context`, is laid out as by `ask`; a list of messages as by `prepare_inputs`.
    """
    if isinstance(prompt, str):
        tree = model.question_tree([prompt], instruction)
        parts = [*model.layout.context(context), tree.stem + tree.branches[0]]
    elif context is not None or instruction is not None:
        raise ValueError("Messages hold their own memories and instructions: give a context only with a question.")
    else:
        parts = model.layout.chat(prompt, add_generation_prompt=True)
    memories = [part for part in parts if isinstance(part, Memory)]
    if any(memory.carrier != "embeddings" for memory in memories):
        raise ValueError("A kv memory is no input embedding. Compress the text with an embeddings checkpoint.")
    model.reader.check([[*memories]], [sum(len(part) for part in parts if not isinstance(part, Memory)) + 1])
    pieces = [embed_part(model.embed, part) for part in parts if len(part)]
    return torch.cat([piece.to("cpu", model.dtype) for piece in pieces])
