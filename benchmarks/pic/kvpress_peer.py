"""Starts a kvpress worker under another Python, and gives it the decoder, layout and task prompt that we use."""

import torch

from pic_compressor import PicCompressorModel
from pic_compressor.data import Passage
from pic_compressor.evaluation.answers import MAX_NEW_TOKENS

from .workers import Remote


class KvPress(Remote):
    def __init__(self, python: str, model: PicCompressorModel, module: str = "kvpress_worker") -> None:
        self.model = model
        setting = {"name": model.config.base_model, "revision": model.config.base_revision, "device": str(model.device)}
        setting |= {"dtype": str(model.dtype).removeprefix("torch.")}
        learned = torch.cat([model.rebuild_token, model.prompt]).tolist()
        super().__init__(python, module, **setting, sink=len(model.layout.sink), learned=learned)

    def answer(self, passage: Passage, ratio: float) -> list[str]:
        layout, tree = self.model.layout, self.model.question_tree([question.text for question in passage.questions])
        prompt = {"context": layout.sink + layout.ids(passage.text), "tails": [tree.stem + b for b in tree.branches]}
        answers = self.call(call="answer", **prompt, ratio=ratio, stops=list(self.model.stop_ids), limit=MAX_NEW_TOKENS)
        return [layout.text(ids).strip() for ids in answers]
