"""The command that starts vLLM on a CPU with our connector, which the benchmark and the tests share."""

import json
from pathlib import Path

ROOT = Path(__file__).parents[2]


def vllm_command(program: str, decoder: str, folder: Path, window: int) -> list[str]:
    """`program` is the `vllm` of its own environment, which finds the connector in this checkout."""
    connector = {
        "kv_connector": "PicConnector",
        "kv_connector_module_path": "pic_compressor_vllm.connector",
        "kv_role": "kv_consumer",
        "kv_connector_extra_config": {"folder": str(folder)},
    }
    environment = [f"PYTHONPATH={ROOT}", "VLLM_CPU_KVCACHE_SPACE=1", "VLLM_CPU_OMP_THREADS_BIND=nobind"]
    environment += ["VLLM_NO_USAGE_STATS=1", "VLLM_HOST_IP=127.0.0.1"]
    flags = ["--dtype", "float32", "--max-model-len", str(window), "--enforce-eager", "--enable-prompt-embeds"]
    flags += ["--structured-outputs-config", json.dumps({"backend": "xgrammar", "disable_any_whitespace": True})]
    return ["env", *environment, program, "serve", decoder, *flags, "--kv-transfer-config", json.dumps(connector)]
