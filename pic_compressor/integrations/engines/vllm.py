"""vLLM's server, whose connector in `pic_compressor_vllm` loads a prefix from the file that `cache_salt` names."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from ...engine.sampling import Sampling
from ...model.memory.tensor_file import write_tensors
from .cells import Cells
from .connection import EngineError, ErrorResponse, Json
from .replica import MemoryNotLoaded, Prefix, Replica, Request, Step, likeliest

PREFIX_VERSION = 1
COMPLETIONS = "/v1/completions"


class Vllm(Replica):
    program, default_url, suffix = "vLLM", "http://127.0.0.1:8000", ".safetensors"
    request_paths = (COMPLETIONS,)
    _served_name: str

    def write(self, path: Path, cells: Cells) -> Prefix:
        """`cells` is (positions, layers, 2, kv heads, head size), so what a replica lacks is the end of the file."""
        dtype = torch.bfloat16 if cells.keys[0].dtype == torch.bfloat16 else torch.float16
        layers = [
            torch.stack(pair).to(dtype).permute(2, 0, 1, 3) for pair in zip(cells.keys, cells.values, strict=True)
        ]
        contents = {"cells": torch.stack(layers, dim=1)}, {"decoder": self.model.decoder_name}
        write_tensors(path, "prefix", PREFIX_VERSION, contents)
        path.chmod(self.folder.stat().st_mode & 0o666)  # safetensors lets only the owner read, and vLLM may be another
        return Prefix(path, len(cells))

    def open(self, path: Path) -> Prefix:
        try:
            with safe_open(path, "pt") as file:
                return Prefix(path, file.get_slice("cells").get_shape()[0])
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged.") from error

    def body(self, request: Request) -> Json:
        """Every option is given, since what is left out would come from the decoder's generation config."""
        sampling, prefix = request.sampling, request.prefix
        return {
            "cache_salt": prefix.path.stem if prefix else request.tenant,
            "model": self._served_name,
            "max_tokens": sampling.max_tokens,
            "stop_token_ids": sorted(self.model.stop_ids),
            "temperature": 0 if sampling.is_greedy else sampling.temperature,
            "top_k": sampling.top_k or 0,
            "top_p": 1 if sampling.top_p is None else sampling.top_p,
            "min_p": sampling.min_p or 0,
            "seed": None if sampling.seed is None else sampling.seed % 2**63,
            "repetition_penalty": sampling.repetition_penalty or 1,
            "frequency_penalty": sampling.frequency_penalty or 0,
            "presence_penalty": sampling.presence_penalty or 0,
            "logit_bias": dict(sampling.logit_bias) or None,
            "logprobs": sampling.top_logprobs,
            **({} if request.schema is None else {"structured_outputs": {"json": request.schema}}),
            "prompt": [self.model.layout.sink[0]] * (prefix.length if prefix else 0) + request.ids,
        }

    def _steps(self, request: Request) -> Generator[Step]:
        if request.prefix:
            self._load(request, request.prefix)
        body = self.body(request) | {"return_token_ids": True, "return_tokens_as_token_ids": True}
        with closing(self.connection.events(COMPLETIONS, body)) as events:
            for choice in (choice for event in events for choice in event["choices"]):
                for at, token in enumerate(choice.get("token_ids") or ()):
                    if (scores := choice.get("logprobs")) is None:
                        yield Step([token], 1)
                        continue
                    top = {int(name.removeprefix("token_id:")): x for name, x in scores["top_logprobs"][at].items()}
                    yield Step([token], 1, scores["token_logprobs"][at], likeliest(top, request.sampling.top_logprobs))
                if reason := choice.get("finish_reason"):
                    if reason not in ("stop", "length"):
                        raise EngineError(self.url, "broke its reply off")
                    yield Step(finish_reason=reason)
                    return

    def _load(self, request: Request, prefix: Prefix) -> None:
        """A server without the connector would read the placeholders as text. Only a whole response has its receipt."""
        body = self.body(replace(request, ids=request.ids[:1], sampling=Sampling(max_tokens=1), schema=None))
        try:
            receipt = self.connection.post(COMPLETIONS, body).get("kv_transfer_params") or {}
        except ErrorResponse as error:
            if error.status != 500:
                raise
            reason = "could not load the memory. Its connector's folder must be --engine-folder, and its model ours"
            raise MemoryNotLoaded(self.url, reason) from error
        if receipt.get("pic_positions") != prefix.length:
            raise MemoryNotLoaded(self.url, "runs without PIC's connector. Start it with --kv-transfer-config")

    def _describe(self) -> Json:
        card = self.connection.get("/v1/models")["data"][0]  # its adapters follow the model itself
        return {name: card[name] for name in ("id", "root", "max_model_len")}

    def _prepare(self, description: Json) -> None:
        self._served_name, self.window = description["id"], min(self.model.window, description["max_model_len"])
