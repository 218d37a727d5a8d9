"""llama.cpp through its C interface, under a Python that has `llama_cpp`. Every figure here is in seconds."""

import logging
import struct
import time
from typing import Any

import llama_cpp as llama
import numpy as np

from .resident import peak_bytes
from .workers import serve

BATCH, PASS = 2048, 512  # llama.cpp's defaults
SHORT_WINDOW = 256
LAYER_HEADER = 12  # bytes before a layer's keys, and before its values, in a saved state
CELLS_HEADER = 16  # bytes before the first layer: whether values are transposed, the layers, and two sizes of rotation


class Context:
    def __init__(self, model: Any, window: int, threads: int, flash: bool) -> None:
        settings = llama.llama_context_default_params()
        settings.n_ctx, settings.n_batch, settings.n_threads, settings.n_threads_batch = window, BATCH, threads, threads
        settings.flash_attn_type = flash
        self.handle = llama.llama_init_from_model(model, settings)
        self.cache = llama.llama_get_memory(self.handle)
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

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

    def answer(self, length: int, question: list[int], count: int) -> tuple[float, float]:
        """The first token after `length` cached ones and a question, and each of `count` more."""
        self.crop(length)
        start, token = time.perf_counter(), self.read(question)
        first = time.perf_counter()
        for _ in range(count):
            token = self.read([token])
        return first - start, (time.perf_counter() - first) / count

    def save(self, path: str) -> None:
        state = np.empty(llama.llama_state_seq_get_size(self.handle, 0), np.uint8)
        llama.llama_state_seq_get_data(self.handle, np.ctypeslib.as_ctypes(state), len(state), 0)
        state.tofile(path)

    def restore(self, state: np.ndarray) -> None:
        if not llama.llama_state_seq_set_data(self.handle, np.ctypeslib.as_ctypes(state), len(state), 0):
            raise RuntimeError("llama.cpp did not take the state.")


def transpose_values(state: np.ndarray, model: Any, cells: int) -> None:
    """Turn a state that flash attention wrote into one for the other kind, which spares a second prefill."""
    head_size = llama.llama_model_n_embd(model) // llama.llama_model_n_head(model)
    layers, width = llama.llama_model_n_layer(model), head_size * llama.llama_model_n_head_kv(model)
    step = LAYER_HEADER + 2 * cells * width
    flags = len(state) - 2 * layers * step - CELLS_HEADER
    if struct.unpack_from("II", state.data, flags) != (0, layers):
        raise RuntimeError("This llama.cpp lays its states out in another way.")
    struct.pack_into("I", state.data, flags, 1)
    for start in range(len(state) - layers * step, len(state), step):
        struct.pack_into("II", state.data, start + 4, 2, width)
        values = np.frombuffer(state.data, np.uint16, cells * width, start + LAYER_HEADER)
        pieces = np.array_split(values.reshape(cells, width), max(cells // 64, 1))  # that stay in cache
        values[:] = np.concatenate([piece.T.copy() for piece in pieces], axis=1).ravel()


class Worker:
    """Its prompt cache holds the instruction too, so that it reads nothing but the question."""

    def __init__(self, gguf: str, threads: int, context: list[int], question: list[int], state: str) -> None:
        logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
        llama.llama_backend_init()
        settings = llama.llama_model_default_params()
        settings.n_gpu_layers = 0
        self.model = llama.llama_model_load_from_file(gguf.encode(), settings)
        if not self.model:
            raise ValueError(f"llama.cpp cannot load {gguf}.")
        self.threads, self.context, self.question, self.state = threads, context, question, state
        self.contexts: dict[tuple[int, bool], Context] = {}
        self._after(0, flash=True).read(question[:1])  # every weight becomes resident

    def _after(self, length: int, flash: bool) -> Context:
        """The context for so many tokens and a question."""
        if (length, flash) not in self.contexts:
            self.contexts[length, flash] = Context(self.model, length + SHORT_WINDOW, self.threads, flash)
        return self.contexts[length, flash]

    def ready(self) -> None:
        pass

    def scratch(self) -> dict[str, float]:
        context = self._after(len(self.context), flash=True)
        result = {"scratch": context.timed(self.context + self.question), "peak": peak_bytes()}
        context.crop(len(self.context))
        context.save(self.state)
        return result

    def restore(self) -> dict[str, float]:
        """On the way, estimate `scratch` from one pass in the text's middle, where a token costs the average."""
        state, length, sample = np.fromfile(self.state, np.uint8), len(self.context), self.context[:PASS]
        context = self._after(length, flash=True)
        context.restore(state)
        context.crop((length - len(sample)) // 2)
        estimate = context.timed(sample) * (length + len(self.question)) / len(sample)
        context.restore(state)
        transpose_values(state, self.model, length)
        self._after(length, flash=False).restore(state)
        if len({self._after(length, flash).read(self.question) for flash in (True, False)}) > 1:
            print("The two kinds of attention chose different tokens. Was the state transposed rightly?")
        return {"estimate": estimate}

    def long(self, count: int, flash: bool) -> dict[str, float]:
        stored, decode = self._after(len(self.context), flash).answer(len(self.context), self.question, count)
        return {"stored": stored, "decode": decode}

    def short(self, count: int, flash: bool) -> dict[str, float]:
        return {"short": self._after(0, flash).answer(0, self.question, count)[1]}


if __name__ == "__main__":
    serve(Worker)
