"""Our side of the race with llama.cpp, in a process of its own, so that its peak memory is a user's."""

from functools import partial

import torch

from pic_compressor import Memory, PicCompressorModel
from pic_compressor.model.attention.cache import MemoryCache, Row

from .contenders import ENDLESS, QUESTION, Clock
from .meters import now, seconds
from .resident import peak_bytes
from .workers import serve

RATIO = 4
WARM_TOKENS = 8
SAMPLE_TOKENS, PASS_TOKENS = 480, 256  # two segments of a memory, and a pass of the whole text


class Worker:
    """`context` and `question` are the ids that llama.cpp reads."""

    def __init__(
        self,
        checkpoint: str,
        weight_bits: int | None,
        text: str,
        threads: int,
        context: list[int],
        question: list[int],
        state: str,
    ) -> None:
        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        self.model = PicCompressorModel.from_pretrained(checkpoint, device_map="cpu", weight_bits=weight_bits)
        self.text, self.context, self.question, self.state = text, context, question, state
        self.starts = self.model.layout.tokenize(text).starts
        self.memory = self.model.compress(text[: self.starts[WARM_TOKENS]])
        self._first_token()  # every first call is paid

    def ready(self) -> None:
        pass

    def _first_token(self) -> None:
        self.model.ask(QUESTION, self.memory, max_new_tokens=1, focus=False)

    def _per_token(self, memory: Memory | None, count: int) -> float:
        clock, prompt = Clock(), torch.tensor([self.question])
        self.model.generate(prompt, memory=memory, streamer=clock, max_new_tokens=count + 1, draft=False, **ENDLESS)
        return (clock.times[-1] - clock.times[1]) / count

    def scratch(self) -> dict[str, float]:
        start, self.memory = now(), self.model.compress(self.text, RATIO)
        self._first_token()
        result = {"scratch": now() - start, "peak": peak_bytes()}
        self.memory.save(self.state)
        return result

    def restore(self) -> dict[str, float]:
        """On the way, estimate `scratch`: each segment costs the same, and the first question places the memory."""
        sample = self.text[: self.starts[SAMPLE_TOKENS]]
        compressing = seconds(partial(self.model.compress, sample, RATIO)) * len(self.starts) / SAMPLE_TOKENS
        self.memory = self.model.load_memory(self.state)
        first = seconds(self._first_token)
        return {"estimate": compressing + first, "placing": first}

    def long(self, count: int) -> dict[str, float]:
        return {"stored": seconds(self._first_token), "decode": self._per_token(self.memory, count)}

    def short(self, count: int) -> dict[str, float]:
        return {"short": self._per_token(None, count)}

    def whole_text(self, count: int) -> dict[str, float]:
        """Without compression, on a cache of copies. The prefill is estimated from a sample in the text's middle."""
        reader, context = self.model.reader, self.context
        cache = self._filled(context)

        def step(ids: list[int]) -> torch.Tensor:
            return reader.logits(reader.read(cache, [ids], keep=1))

        times = {"stored": seconds(partial(step, self.question))}
        times["decode"] = seconds(lambda: [step([token]) for token in context[:count]]) / count
        sample = context[:PASS_TOKENS]
        cache.crop((len(context) - len(sample)) // 2 - cache.rows[0].tokens)
        return times | {"estimate": seconds(lambda: reader.read(cache, [sample], keep=0)) * len(context) / len(sample)}

    def _filled(self, context: list[int]) -> MemoryCache:
        cache, length = self.model.reader.prefill([[context[:1]]]), len(context)
        cache.rows, cache.positions = [Row(tokens=length, position=length)], torch.arange(float(length))[None]
        for layer in cache.layers:
            layer.update(*(first.expand(-1, -1, length - 1, -1) for first in (layer.keys, layer.values)))
        return cache


if __name__ == "__main__":
    serve(Worker)
