import os
import subprocess
import sys
import tempfile

import pytest
import torch

from .loopback_hub import LoopbackHub

# Tests' calibrations and answers stay out of the user's cache. The Hub's client reads this when it is imported.
ASSETS = tempfile.TemporaryDirectory()
os.environ["HF_ASSETS_CACHE"] = ASSETS.name
if not torch.cuda.is_available():  # Triton reads this when it is imported, which transformers may do
    os.environ["TRITON_INTERPRET"] = "1"
BLOCK_PACKAGES = "import sys; sys.modules.update(pic_compressor=None, modeling_brillm_cs=None, _brillm_pic=None)\n"


@pytest.fixture
def hub(tmp_path):
    """A loopback Hub. `hub.env` points a subprocess at it; the client reads its endpoint when it is imported."""
    server = LoopbackHub()
    server.env = {
        "HF_ENDPOINT": server.url,
        "HF_HOME": str(tmp_path / "hf-home"),
        "HF_HUB_CACHE": str(tmp_path / "hf-home" / "hub"),
        "HF_TOKEN": "hf_secret_for_tests",
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "NO_PROXY": "127.0.0.1",
    }
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def python(tmp_path):
    """`python(script, *arguments, env={...})` runs a script outside the checkout, and returns what it printed."""

    def run(script, *arguments, env=None, cwd=tmp_path):
        environment = {**os.environ, "HF_MODULES_CACHE": str(tmp_path / "hf-modules"), **(env or {})}
        command = [sys.executable, "-c", script, *map(str, arguments)]
        done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture
def bare_python(python):
    """As `python`, but neither of this project's packages can be imported."""
    return lambda script, *arguments, **options: python(BLOCK_PACKAGES + script, *arguments, **options)
