"""llama.cpp through its C interface, under a Python that has `llama_cpp`. Every figure here is in seconds."""

import ctypes
import logging
import time
from typing import Any

import llama_cpp as llama
import numpy as np

from .workers import serve

BATCH = 2048  # llama.cpp's default, which it splits into passes of 512
SHORT_WINDOW = 256
COPIED = 32


class Context:
    def __init__(self, model: Any, window: int, threads: int, flash: bool) -> None:
        settings = llama.llama_context_default_params()
        settings.n_ctx, settings.n_batch, settings.n_threads, settings.n_threads_batch = window, BATCH, threads, threads
        setattr(settings, "flash_attn_type" if hasattr(settings, "flash_attn_type") else "flash_attn", flash)
        settings.n_seq_max, settings.kv_unified = 2, True  # `fill` passes its copies through a second sequence
        self.handle = llama.llama_init_from_model(model, settings)
        self.cache = llama.llama_get_memory(self.handle)
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def __len__(self) -> int:
        return llama.llama_memory_seq_pos_max(self.cache, 0) + 1

    def crop(self, length: int) -> None:
        llama.llama_memory_seq_rm(self.cache, 0, length, -1)

    def read(self, ids: list[int]) -> int:
        """The likeliest next token."""
        for at in range(0, len(ids), BATCH):
            part = ids[at : at + BATCH]
            tokens = (llama.llama_token * len(part))(*part)
            if status := llama.llama_decode(self.handle, llama.llama_batch_get_one(tokens, len(part))):
                raise RuntimeError(f"llama_decode returned {status}.")
        return int(np.ctypeslib.as_array(llama.llama_get_logits_ith(self.handle, -1), (self.vocabulary,)).argmax())

    def timed(self, ids: list[int]) -> float:
        start = time.perf_counter()
        self.read(ids)
        return time.perf_counter() - start

    def fill(self, ids: list[int]) -> None:
        """As many cells as `ids` has, copied from its first few. For trials only: it reads slower than a real one."""
        self.crop(0)
        self.read(ids[:COPIED])
        size = llama.llama_state_seq_get_size(self.handle, 0)
        state = (ctypes.c_uint8 * size)()
        llama.llama_state_seq_get_data(self.handle, state, size, 0)
        while (length := len(self)) < len(ids):
            if not llama.llama_state_seq_set_data(self.handle, state, size, 1):
                raise RuntimeError("llama.cpp did not copy its cache.")
            llama.llama_memory_seq_add(self.cache, 1, -1, -1, length)
            llama.llama_memory_seq_cp(self.cache, 1, 0, -1, -1)
            llama.llama_memory_seq_rm(self.cache, 1, -1, -1)
        self.crop(len(ids) - 1)
        self.read(ids[-1:])  # which rotates the copies to their positions

    def answer(self, length: int, question: list[int], count: int) -> tuple[float, float]:
        """The first token after `length` cached ones and a question, and each of `count` more."""
        self.crop(length)
        start, token = time.perf_counter(), self.read(question)
        first = time.perf_counter()
        for _ in range(count):
            token = self.read([token])
        return first - start, (time.perf_counter() - first) / count


class Worker:
    def __init__(self, gguf: str, threads: int, flash: bool, context: list[int], question: list[int]) -> None:
        logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
        llama.llama_backend_init()
        settings = llama.llama_model_default_params()
        settings.n_gpu_layers = 0
        if not (model := llama.llama_model_load_from_file(gguf.encode(), settings)):
            raise ValueError(f"llama.cpp cannot load {gguf}.")
        self.context, self.question = context, question
        self.empty = Context(model, SHORT_WINDOW, threads, flash)
        self.long = Context(model, len(context) + SHORT_WINDOW, threads, flash)
        self.empty.answer(0, question, 1)  # every weight becomes resident

    def version(self) -> str:
        return llama.__version__

    def short(self, count: int) -> dict[str, float]:
        question, short = self.empty.answer(0, self.question, count)
        return {"question": question, "short": short}

    def fill(self) -> None:
        self.long.fill(self.context)

    def deep(self, count: int) -> dict[str, float]:
        if not len(self.long):
            self.long.read(self.context)
        stored, decode = self.long.answer(len(self.context), self.question, count)
        return {"stored": stored, "decode": decode}

    def scratch(self) -> float:
        self.long.crop(0)
        return self.long.timed(self.context + self.question)

    def estimate_scratch(self, count: int) -> float:
        """From `count` tokens in the middle of the context, where a token costs the average."""
        middle = self.context[max(0, len(self.context) - count) // 2 :][:count]
        self.long.crop((len(self.context) - len(middle)) // 2)
        return self.long.timed(middle) / len(middle) * len(self.context + self.question)


if __name__ == "__main__":
    serve(Worker)
