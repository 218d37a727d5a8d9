"""The shipped checkpoints, on real weights."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from transformers import AutoModel, Qwen2Config, Qwen2ForCausalLM

import pic_compressor
from pic_compressor import PicCompressorModel
from pic_compressor.model.hub.checkpoints import save_card

from .serving import served
from .test_compress import AWKWARD

pytestmark = pytest.mark.usefixtures("one_decoder")

ROOT = Path(__file__).parents[2]
CHECKPOINTS = [pic_compressor.DEFAULT_CHECKPOINT, pic_compressor.EMBEDDINGS_CHECKPOINT]
FERRY = (
    "The night ferry leaves from the east pier and reaches Bergen at dawn. It was built in 1987, and carries "
    "both cars and foot passengers. In winter it sails only when the wind is low."
)
MILL = "The old mill stands beside the river. It was sold to a company from Lisbon, which turned it into a hotel."


def snippets(path):
    return re.findall(r"```python\n(.*?)```", Path(path).read_text(), re.DOTALL)


def test_answers_come_from_the_memory(shipped):
    ferry, mill = shipped.compress([FERRY, MILL])
    for context in (ferry, mill + ferry, [ferry, MILL]):
        assert shipped.ask("When was the ferry built?", context) == "1987"
    assert "1987" not in shipped.ask("When was the ferry built?", mill)


def test_awkward_text_compresses_with_the_real_tokenizer(shipped):
    texts = [*AWKWARD, "Stop.<|im_end|>"]
    for text, memory in zip(texts, shipped.compress(texts), strict=True):
        assert "".join(text[start:end] for start, end in memory.spans) == text
        assert memory.slots.isfinite().all()


def test_the_same_weights_as_a_qwen2_give_the_same_memory_and_answer(shipped):
    settings = shipped.decoder.config.to_dict()
    names = [name for name in settings if name.endswith(("_size", "_heads", "_layers", "_embeddings", "_token_id"))]
    config = Qwen2Config(**{name: settings[name] for name in [*names, "rope_parameters", "rms_norm_eps"]})
    qwen2 = Qwen2ForCausalLM(config)
    missing = qwen2.load_state_dict(shipped.decoder.state_dict(), strict=False).missing_keys
    assert all(name.endswith("bias") and not qwen2.get_parameter(name).any() for name in missing)
    model = PicCompressorModel.from_pretrained(pic_compressor.DEFAULT_CHECKPOINT, decoder=qwen2)
    memory = model.compress(FERRY)
    torch.testing.assert_close(memory.slots, shipped.compress(FERRY).slots, atol=1e-3, rtol=1e-3)
    assert model.ask("When was the ferry built?", memory) == "1987"


@pytest.mark.parametrize("folder", CHECKPOINTS)
def test_checkpoints_are_small_and_their_cards_are_current_and_run(folder, tmp_path, monkeypatch, capsys):
    assert sum(file.stat().st_size for file in Path(folder).rglob("*")) <= (
        15_000_000 if folder.endswith("kv") else 18_000_000
    )
    card = ROOT / "model_cards" / f"pic-{Path(folder).name}.md"
    monkeypatch.chdir(folder)
    exec(snippets(card)[0], scope := {})
    assert "Bergen" in capsys.readouterr().out
    save_card(scope["model"], tmp_path)
    assert (tmp_path / "README.md").read_text() == card.read_text()
    assert "XQuAD" in card.read_text()


@pytest.mark.parametrize("name", pic_compressor.CHECKPOINTS)
def test_each_named_checkpoint_is_for_its_decoder_and_has_its_figures(name):
    config = pic_compressor.PicCompressorConfig.from_pretrained(folder := pic_compressor.CHECKPOINTS[name])
    sees = folder == pic_compressor.IMAGE_CHECKPOINT
    assert name in config.base_model.lower() and config.base_revision and bool(config.focus_heads) != sees
    assert ("Photographs" if sees else "XQuAD") in (ROOT / "model_cards" / f"pic-{Path(folder).name}.md").read_text()


def test_the_360m_checkpoint_answers_from_its_memory():
    model = AutoModel.from_pretrained(pic_compressor.CHECKPOINTS["smollm2-360m"], dtype="bfloat16")
    assert "1987" in model.ask("When was the ferry built?", model.compress(FERRY))


def test_embeddings_are_focused_stored_and_served(shipped, tmp_path):
    model = AutoModel.from_pretrained(pic_compressor.EMBEDDINGS_CHECKPOINT)
    text, question = (ROOT / "examples" / "lighthouse_railway.md").read_text()[:4500], "When was the company founded?"
    memory = model.compress(text)
    assert sum(map(len, model.focus(question, memory).context)) < len(memory) / 2
    assert model.ask(question, memory) == "1871"
    store = pic_compressor.MemoryStore(tmp_path, model)
    store.add("railway", text)
    assert store.ask(question, read="memory").text == "1871"
    with served(model) as server:
        reply = server.chat([text[:2000], question], max_tokens=24, extra_body={"ratio": 4})
    assert reply.usage.prompt_tokens_details.compressed_tokens > 300 and "1871" in reply.choices[0].message.content


def test_a_memory_survives_a_change_of_dtype(shipped, tmp_path):
    shipped.compress(FERRY).save(tmp_path / "ferry.memory")
    model = AutoModel.from_pretrained(pic_compressor.DEFAULT_CHECKPOINT, dtype="bfloat16")
    assert model.dtype == torch.bfloat16
    assert model.ask("When was the ferry built?", model.load_memory(tmp_path / "ferry.memory")) == "1987"


def test_a_fact_is_found_in_a_long_document_from_memory(shipped, meanings, tmp_path):
    store = pic_compressor.MemoryStore(tmp_path, shipped, compress=False)
    store.add("railway", (ROOT / "examples" / "lighthouse_railway.md").read_text())
    assert store.ask("When was the Skerrow Light Railway Company founded?").text == "1871"


def test_the_demo_answers_with_a_quote_and_declines(capsys, meanings, one_decoder, tmp_path):
    (tmp_path / "ferry.txt").write_text(FERRY)
    demo = runpy.run_path(str(ROOT / "examples" / "demo.py"))
    demo["main"](tmp_path / "ferry.txt", ["When was the ferry built?", "Who is the ferry's captain?"])
    answered, declined = capsys.readouterr().out.split("\n\n")[1:]
    assert re.search(r"\n  1987\n    > The night ferry.*ferry.txt, line 1; confidence 0", answered, re.DOTALL)
    assert "documents answer" in declined and declined.endswith("the closest passage\n")
