"""`pipeline("pic-question-answering")`: a context and a question in, an answer out."""

import os
from typing import Any

from huggingface_hub import CommitInfo
from transformers import Pipeline

TASK = "pic-question-answering"


class PicQuestionAnsweringPipeline(Pipeline):
    """Call it with `question=` and `context=`, or with a dict of both, or a list or dataset of such dicts.

    A text or image is compressed first, at `ratio` or into `slots`; a `Memory` is read as it is. Of a long one, only
    the parts that the question needs are read, unless `focus=False`.
    """

    _load_tokenizer = _load_processor = _load_image_processor = _load_feature_extractor = False
    _load_video_processor = False

    def __call__(self, inputs: Any = None, *, question: Any = None, context: Any = None, **options: Any) -> Any:
        if inputs is None and isinstance(question, list):
            contexts = context if isinstance(context, list) else [context] * len(question)
            inputs = [{"question": q, "context": c} for q, c in zip(question, contexts, strict=True)]
        # `ask` pads and batches by itself, and memories are not tensors that a pipeline could collate.
        options.update(batch_size=1, num_workers=0, latest={})
        return super().__call__({"question": question, "context": context} if inputs is None else inputs, **options)

    def save_pretrained(self, save_directory: str | os.PathLike[str], **options: Any) -> None:
        """The model's checkpoint holds the pipeline too."""
        self.model.save_pretrained(save_directory, **options)

    def push_to_hub(self, repo_id: str, **options: Any) -> CommitInfo:
        return self.model.push_to_hub(repo_id, **options)

    def _sanitize_parameters(self, **options: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        return {}, options, {}  # `ask` refuses what it does not know

    def preprocess(self, inputs: Any) -> dict[str, Any]:
        if not isinstance(inputs, dict) or inputs.get("question") is None or inputs.get("context") is None:
            raise ValueError("Each input needs a question and a context.")
        return {"question": inputs["question"], "context": inputs["context"]}

    def _forward(
        self,
        inputs: dict[str, Any],
        latest: dict[str, Any],
        ratio: float | None = None,
        slots: int | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """`latest` holds the last input's memories, so that a run of questions on one text compresses it once."""
        parts = self.model.layout.items(inputs["context"])
        keys = [getattr(part, "digest", part) for part in parts]  # a picture has one
        sources = {key: part for key, part in zip(keys, parts, strict=True) if isinstance(key, str)}
        made = {key: latest.get(key) or self.model.compress(part, ratio, slots) for key, part in sources.items()}
        latest.clear()
        latest.update(made)
        memories = [made.get(key, key) for key in keys]
        return {
            "answer": self.model.ask(inputs["question"], memories, **options),
            "tokens": sum(memory.num_tokens for memory in memories),
            "slots": sum(map(len, memories)),
        }

    def postprocess(self, outputs: dict[str, Any]) -> dict[str, Any]:
        return outputs
