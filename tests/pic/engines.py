"""Other engines' servers over a tiny decoder: the real ones, where they are installed, and a stand-in for vLLM."""

import json
import os
import shutil
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import DynamicCache

from benchmarks.pic.engine_servers import vllm_command
from benchmarks.pic.serving_clients import started

from . import tiny

SIZES = dict(hidden_size=64, head_dim=32, num_attention_heads=4, num_hidden_layers=2, tie_word_embeddings=False)


def make_model(folder, architecture="llama", seed=0):
    """Its heads have a size that vLLM takes. Unless it is forced to, it writes no part of a character, and no end."""
    tokenizer, decoder = tiny.make_tokenizer(), tiny.make_decoder(architecture, seed, **SIZES)
    texts = (tokenizer.decode([id], skip_special_tokens=True) for id in range(decoder.config.vocab_size))
    decoder.lm_head.weight.data[[not (text and text.isascii() and text.isprintable()) for text in texts]] = 0
    decoder.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tiny.make_model(str(folder))


def write_gguf(model, path):
    """As llama.cpp's converter would, which interleaves a Llama's queries and keys."""
    import gguf

    config, spec = model.decoder.config, json.loads(model.tokenizer.backend_tokenizer.to_str())
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    tokens = [model.tokenizer.convert_ids_to_tokens(id) or f"[PAD{id}]" for id in range(config.vocab_size)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    is_control = [token.startswith(("<|", "[PAD")) for token in tokens]
    writer.add_token_types([gguf.TokenType.CONTROL if flag else gguf.TokenType.NORMAL for flag in is_control])
    writer.add_token_merges([" ".join(pair) for pair in spec["model"]["merges"]])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    for name, tensor in model.decoder.state_dict().items():
        if config.model_type == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def llama_server(model, folder, *flags):
    """Yields a client. `.ci/install-llama-cpp` puts the program where this looks first."""
    program = shutil.which("llama-server", path=f"{sys.prefix}/llama.cpp/bin{os.pathsep}{os.environ['PATH']}")
    if program is None:
        pytest.skip("llama-server is not installed")
    write_gguf(model, weights := Path(model.decoder.name_or_path, "model.gguf"))
    saving = ["--slot-save-path", str(folder)] if folder else []
    with started([program, "-m", str(weights), "-t", "1", "--no-webui", *saving, *flags]) as client:
        yield client


@contextmanager
def vllm_server(model, folder):
    """Set PIC_TEST_VLLM to the `vllm` program of its own environment."""
    if not (program := os.environ.get("PIC_TEST_VLLM")):
        pytest.skip("PIC_TEST_VLLM is not set")
    with started(vllm_command(program, model.decoder.name_or_path, folder, window=512)) as client:
        yield client


class StandIn(ThreadingHTTPServer):
    """Answers greedily as vLLM does with our connector. Set `delay`, `has_connector` or `breaks_after` to spoil it."""

    def __init__(self, decoder, folder):
        super().__init__(("127.0.0.1", 0), StandInHandler)
        self.decoder, self.folder, self.url = decoder, folder, f"http://127.0.0.1:{self.server_port}"
        self.delay, self.has_connector, self.breaks_after, self.is_down = 0, True, None, False
        self.bodies = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def verify_request(self, *_):
        return not self.is_down

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)

    @property
    def salts(self):
        """Of the replies that it has streamed, apart from trials."""
        return [body["cache_salt"] for body in self.bodies if body.get("stream") and "trial" not in body["cache_salt"]]


class StandInHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def begin(self, status, content_type, text=""):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        card = {"id": "tiny", "root": self.server.decoder.name_or_path, "max_model_len": 256}
        self.begin(200, "application/json", json.dumps({"data": [card]}))

    @torch.no_grad()
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.bodies.append(body)
        time.sleep(server.delay)
        cache, ids, receipt = DynamicCache(), body["prompt"], None
        if server.has_connector and body["cache_salt"].startswith("pic-"):
            if not (path := server.folder / f"{body['cache_salt']}.safetensors").exists():
                return self.begin(500, "application/json", json.dumps({"error": {"message": "Internal server error"}}))
            cells = load_file(path)["cells"].float()
            for index, (keys, values) in enumerate(cells.permute(1, 2, 3, 0, 4)):
                cache.update(keys[None], values[None], index)
            ids, receipt = ids[len(cells) :], {"pic_positions": len(cells)}
        if not body.get("stream"):
            return self.begin(200, "application/json", json.dumps({"kv_transfer_params": receipt}))
        self.begin(200, "text/event-stream")
        for count in range(1, 1 + min(body["max_tokens"], server.breaks_after or body["max_tokens"])):
            logprobs = server.decoder(torch.tensor([ids]), cache=cache).logits[0, -1].log_softmax(0)
            ids = [int(logprobs.argmax())]
            choice = {"token_ids": ids, "finish_reason": "length" if count == body["max_tokens"] else None}
            if body["logprobs"] is not None:
                top = {f"token_id:{id}": float(logprobs[id]) for id in logprobs.topk(body["logprobs"]).indices.tolist()}
                choice["logprobs"] = {"token_logprobs": [float(logprobs.max())], "top_logprobs": [top]}
            self.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
