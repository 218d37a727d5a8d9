import pytest
from transformers import AutoModel

import pic_compressor
from pic_compressor.calibration import corrections
from pic_compressor.model.decoder import loading
from pic_compressor.store import memory_store

from . import tiny


@pytest.fixture(scope="session")
def bases(tmp_path_factory):
    return {name: tiny.save_base(tmp_path_factory.mktemp(name), name) for name in ("qwen2", "llama", "qwen3")}


@pytest.fixture(scope="session")
def base(bases):
    return bases["qwen2"]


@pytest.fixture(scope="session", params=["kv", "embeddings"])
def model(request, base):
    """Shared by many tests: do not change it."""
    return tiny.make_model(base, carrier=request.param)


@pytest.fixture(scope="session")
def checkpoint(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    tiny.make_model(base).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def shipped():
    return AutoModel.from_pretrained(pic_compressor.DEFAULT_CHECKPOINT)


@pytest.fixture
def one_decoder(shipped, monkeypatch):
    """Whatever the test loads over the shipped base, with no options, gets the decoder that is loaded already."""
    load = loading.load_frozen

    def reuse(name, revision, options):
        is_plain = not any(map(options.get, loading.MODEL_OPTIONS))
        return shipped.decoder if is_plain and name == shipped.config.base_model else load(name, revision, options)

    monkeypatch.setattr(loading, "load_frozen", reuse)


@pytest.fixture(autouse=True)
def words_alone(request, monkeypatch):
    """Tiny texts have no meaning to find. A test that takes `meanings` gets the true default."""
    if "meanings" not in request.fixturenames:
        monkeypatch.setattr(memory_store, "DEFAULT_EMBEDDER", "none")


@pytest.fixture(autouse=True)
def short_calibrations(monkeypatch):
    monkeypatch.setattr(corrections, "TEXTS", 2)


@pytest.fixture
def meanings():
    assert memory_store.DEFAULT_EMBEDDER == "english"
