"""Starts `kvpress_worker` under another Python, and gives it the decoder, layout and task prompt that we use."""

import json
import subprocess
from pathlib import Path
from typing import Any

import torch

from pic_compressor import PicCompressorModel
from pic_compressor.data import Passage
from pic_compressor.evaluation.answers import MAX_NEW_TOKENS


class KvPress:
    def __init__(self, python: str, model: PicCompressorModel) -> None:
        command, pipe = [python, "-m", f"{__package__}.kvpress_worker"], subprocess.PIPE
        self.model = model
        self.process: Any = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=Path(__file__).parents[2])
        setting = {"name": model.config.base_model, "revision": model.config.base_revision, "device": str(model.device)}
        setting |= {"dtype": str(model.dtype).removeprefix("torch.")}
        learned = torch.cat([model.rebuild_token, model.prompt]).tolist()
        print(
            json.dumps({**setting, "sink": len(model.layout.sink), "learned": learned}),
            file=self.process.stdin,
            flush=True,
        )

    def call(self, **request: Any) -> Any:
        print(json.dumps(request), file=self.process.stdin, flush=True)
        if not (reply := self.process.stdout.readline()):
            raise RuntimeError("The kvpress worker has stopped: its error is above.")
        return json.loads(reply)

    def answer(self, passage: Passage, ratio: float) -> list[str]:
        layout, tree = self.model.layout, self.model.question_tree([question.text for question in passage.questions])
        prompt = {"context": layout.sink + layout.ids(passage.text), "tails": [tree.stem + b for b in tree.branches]}
        answers = self.call(call="answer", **prompt, ratio=ratio, stops=list(self.model.stop_ids), limit=MAX_NEW_TOKENS)
        return [layout.text(ids).strip() for ids in answers]
