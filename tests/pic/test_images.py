"""Images as memory, on a tiny random vision-language model."""

import base64
import io
import random
import struct
import zlib
from pathlib import Path

import numpy as np
import openai
import pytest
import torch
from PIL import Image
from torch.testing import assert_close
from transformers import (
    AutoModel,
    AutoModelForImageTextToText,
    Idefics3Config,
    Idefics3ImageProcessorPil,
    Idefics3Processor,
    pipeline,
)

from pic_compressor import Chat, PicCompressorModel, training
from pic_compressor.calibration import fitting as calibration
from pic_compressor.formats.images import load_image
from pic_compressor.model.inputs.pixels import to_rgb
from pic_compressor.model.writers.batch import SegmentBatch
from pic_compressor.tasks.regions import find_regions

from . import reference, tiny
from .serving import served
from .test_cli import run  # noqa: F401
from .test_training import arguments

TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role }}{{ ':' if m.content[0].type == 'image' else ': ' }}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def noise(width=64, height=40, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def opened(data):
    return np.asarray(to_rgb(load_image(io.BytesIO(data), "photo"), 4096)).astype(int)


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    """Tiles of 32 pixels give 4 × 4 tokens, and an image has up to 2 × 2 of them."""
    folder, tokenizer = tmp_path_factory.mktemp("vlm"), tiny.make_tokenizer(template=None)
    marks = ["<global-img>", *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2))]
    tokenizer.add_tokens(marks, special_tokens=True)
    images = Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = Idefics3Processor(images, tokenizer, image_seq_len=16, chat_template=TEMPLATE)
    tower = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=32)
    config = Idefics3Config(
        text_config=tiny.make_decoder("llama", vocab_size=336).config.to_dict(),
        vision_config=tower | {"patch_size": 4, "initializer_range": 0.3},
        image_token_id=processor.image_token_id,
        pad_token_id=0,
    )
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def seeing(vlm):
    return tiny.make_model(vlm, ratio=8)


@pytest.fixture(scope="module")
def folder(seeing, tmp_path_factory):
    seeing.save_pretrained(path := tmp_path_factory.mktemp("seeing"))
    return str(path)


def logits(model, *content):
    return model(**model.prepare_inputs([{"role": "user", "content": list(content)}])).logits[0, -1]


@pytest.mark.parametrize("size", [(64, 40), (20, 60), (17, 1), (500, 3), (33, 32)])
def test_an_image_is_read_as_the_plain_model_reads_it_and_so_is_its_memory_at_ratio_1(seeing, size):
    image, vision = noise(*size), seeing.layout.vision
    parts = [{"type": "image", "image": to_rgb(image, 128)}, {"type": "text", "text": "the mill?"}]
    options = dict(add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt")
    plain = vision.tower(**vision.processor.apply_chat_template([{"role": "user", "content": parts}], **options))
    for content in ([image, "the mill?"], parts, [seeing.compress(image, ratio=1), "the mill?"]):
        assert_close(logits(seeing, *content), plain.logits[0, -1], atol=1e-4, rtol=1e-4)


def test_the_memory_is_an_ordinary_one(seeing, tmp_path):
    image, other = noise(), noise(seed=1)
    memory, words, second = seeing.compress([image, tiny.text(40), other], ratio=8)
    assert (memory.num_tokens, len(memory)) == (5 * 16 + 14, 12)
    assert_close(memory.slots, seeing.compress(image).slots)
    assert not torch.allclose(memory.slots, second.slots)
    memory.save(tmp_path / "photo.memory")
    joined = seeing.load_memory(tmp_path / "photo.memory") + words + second
    assert joined.spans[-1][1] == len(tiny.text(40))
    assert_close(logits(seeing, joined, "?"), logits(seeing, memory, words, second, "?"), atol=1e-4, rtol=1e-4)
    tree = seeing.question_tree(["Who?"])
    expected = reference.greedy(seeing, [seeing.layout.sink, memory, tree.stem + tree.branches[0]], 4)
    assert seeing.continue_trees([seeing.layout.context(memory)], [tree], 4) == [expected]
    assert len(seeing.compress(image, slots=1)) == 1


def test_blocks_are_patches_of_neighbours(seeing):
    picture = seeing.layout.tokenize(noise())
    blocks = picture.segment(20).blocks[picture.is_patch].reshape(5, 2, 2, 2, 2)
    assert (blocks == np.arange(20).reshape(5, 2, 1, 2, 1)).all()
    for slots in range(1, len(picture.ids) + 1):
        batch = SegmentBatch([picture.segment(slots)], seeing.device)
        assert batch.in_block[0].sum(dim=1).min() > 0 and batch.in_block.sum() == len(picture.ids)


def test_an_image_token_in_a_users_text_stays_text(seeing):
    ids = sum(seeing.layout.chat([{"role": "user", "content": "see <image> here"}]), [])
    assert seeing.layout.vision.processor.image_token_id not in ids and "see <image> here" in seeing.layout.text(ids)


def test_what_cannot_read_images_says_so(model, vlm, seeing):
    with pytest.raises(ValueError, match="reads no images"):
        model.ask("Who?", noise())
    with pytest.raises(ValueError, match="needs carrier='kv'"):
        tiny.make_model(vlm, carrier="embeddings")
    with pytest.raises(TypeError, match="are not opened"):
        logits(seeing, {"type": "image", "url": "photo.png"})


def test_every_kind_of_file_gives_the_same_pixels():
    grey = noise().convert("L").point(lambda level: level // 2)
    clean, turned = opened(saved(grey.convert("RGB"))), Image.Exif()
    turned[0x0112] = 6
    ink = Image.merge("LA", [Image.new("L", grey.size), grey.point(lambda level: 255 - level)])
    for data in (
        saved(grey),
        saved(grey.convert("P"), "GIF"),
        saved(grey.convert("CMYK"), "TIFF"),
        saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)),
        saved(Image.fromarray(np.asarray(grey).astype(np.float32) / 255), "TIFF"),
        saved(grey.rotate(90, expand=True), exif=turned),
        saved(grey.rotate(90, expand=True), "TIFF", exif=turned),
        saved(ink),
    ):
        assert np.abs(opened(data) - clean).max() <= 1
    chalk = Image.merge("LA", [Image.new("L", grey.size, 255), grey])
    assert np.abs(opened(saved(chalk)) - clean).max() <= 1


def test_sixteen_bits_keep_their_transparency_and_their_white():
    levels = np.array([[0, 0x4040, 0xFFFF]], np.uint16)
    assert opened(saved(Image.fromarray(levels), transparency=0))[0, :, 0].tolist() == [255, 64, 255]
    white_is_zero = saved(Image.fromarray(levels), "TIFF", tiffinfo={262: 0})
    assert opened(white_is_zero)[0, :, 0].tolist() == [255, 191, 0]


def test_a_large_image_is_converted_in_strips_to_the_same_pixels(monkeypatch):
    image = Image.fromarray(np.asarray(noise(301, 203).convert("L")).astype(np.uint16) * 257)
    whole = to_rgb(image, 100)
    monkeypatch.setattr("pic_compressor.model.inputs.pixels.STRIP_PIXELS", 2000)
    assert whole.size == (100, 67) and to_rgb(image, 100).tobytes() == whole.tobytes()


@pytest.mark.parametrize(
    "tag", [struct.pack("<HHI4s", 282, 2, 3, b"72"), struct.pack("<HHI4s", 282, 5, 9, b"\xff\xff")]
)
def test_a_photograph_with_a_broken_exif_tag_is_still_turned(tag):
    tags = struct.pack("<HHHII", 3, 274, 3, 1, 6) + struct.pack("<HHII", 296, 3, 1, 2) + tag
    assert opened(saved(noise(), "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags + bytes(4))).shape == (64, 40, 3)


def test_a_tiny_image_is_one_tile_and_a_tall_one_is_read_in_parts(seeing):
    vision, tall = seeing.layout.vision, noise(32, 192)
    assert vision.picture(noise(16, 16)).is_patch.sum() == 16
    picture, parts = vision.picture(tall), [tall.crop((0, top, 32, top + 67)) for top in (0, 62, 125)]
    assert_close(picture.embeddings, torch.cat([vision.picture(part).embeddings for part in parts]))
    regions = find_regions(seeing, picture)
    assert (regions.tiles.shape, regions.whole.shape) == ((24, 4), (12, 4))
    with pytest.raises(ValueError, match="too tall"):
        vision.picture(noise(32, 900))


def claiming(side):
    data = saved(noise())
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    "data, cause",
    [
        (claiming(12_000), "12,000 × 12,000 pixels"),
        (claiming(60_000), "limit of 120,000,000 pixels"),
        (saved(noise())[:-900], "damaged"),
        (saved(noise())[:500] + b"x" + saved(noise())[501:], "damaged"),
        (saved(noise(), "TIFF", save_all=True, append_images=[noise()]), "2 pages"),
        (saved(noise(), "EPS"), "is not one of"),
        (b"", "damaged"),
    ],
    ids=["large", "huge", "cut", "altered", "pages", "postscript", "empty"],
)
def test_a_bad_file_is_refused_before_it_is_decoded(data, cause, monkeypatch):
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", lambda self: pytest.fail("decoded"))
    with pytest.raises(ValueError, match=f"photo .*{cause}"):
        load_image(io.BytesIO(data), "photo")


def test_a_jpeg_that_was_cut_short_is_refused(seeing):
    data = saved(noise(), "JPEG")[:-300]
    for read in (opened, lambda data: seeing.compress(Image.open(io.BytesIO(data)))):
        with pytest.raises(ValueError, match="damaged"):
            read(data)


def test_from_decoder_calibrates_for_text_and_pictures_alike(vlm, monkeypatch):
    monkeypatch.setattr(calibration, "REPLY_TOKENS", 6)
    model = PicCompressorModel.from_decoder(AutoModelForImageTextToText.from_pretrained(vlm), tiny.text(200))
    writer = model.compressor
    assert writer.selector.token_score.any() and writer.picture_selector.token_score.any()
    assert not writer.selector.token_score.equal(writer.picture_selector.token_score)
    assert (model.config.ratio, model.record["stages"][0]["pictures"]) == (8, calibration.DRAWINGS)
    again = PicCompressorModel.from_decoder(vlm, tiny.text(200))
    assert_close(again.compress(noise()).slots, model.compress(noise()).slots)
    assert model.to(torch.bfloat16).compress(noise()).slots.isfinite().all()


def test_training_runs_the_tower_once_for_each_picture_and_lowers_the_loss(vlm, tmp_path):
    model, calls = tiny.make_model(vlm), []
    model.layout.vision.tower.model.vision_model.register_forward_hook(lambda *_: calls.append(1))
    first, pictures = (training.look_at(model, [noise(), noise(seed=1)], tmp_path / "features") for _ in range(2))
    assert_close(first[1].embeddings, pictures[1].embeddings)
    examples = training.picture_examples(model, pictures, [["Who?"], []], training.Mix([8]), each=1)
    before, text_weights = model(**training.PicCollator()(examples)).loss, model.compressor.selector.up.clone()
    training.PicTrainer(model, arguments(tmp_path, max_steps=6, learning_rate=2e-3), train_dataset=examples).train()
    assert model.eval()(**training.PicCollator()(examples)).loss < before
    assert len(calls) == 2 * 5 and model.compressor.selector.up.equal(text_weights)


def test_a_chat_about_an_image_resumes(seeing, tmp_path):
    chat = Chat(seeing, document=noise(), budget=256)
    chat.send("Describe the mill.", max_new_tokens=3)
    chat.save(tmp_path / "talk")
    (read, *_) = Chat.load(tmp_path / "talk", seeing).context("Go on.")[-1]["content"]
    assert_close(read.slots, seeing.compress(noise()).slots)


def test_the_pipeline_compresses_an_image(seeing):
    found = pipeline("pic-question-answering", model=seeing)(question="Who?", context=noise(), max_new_tokens=4)
    assert found == {"answer": seeing.ask("Who?", seeing.compress(noise()), 4), "tokens": 94, "slots": 12}


def test_remote_code_reads_images(bare_python, folder, seeing, tmp_path):
    noise().save(tmp_path / "photo.png")
    script = """
from PIL import Image
from transformers import AutoModel
model = AutoModel.from_pretrained(sys.argv[1], trust_remote_code=True)
print(ascii(model.ask("Who?", model.compress(Image.open("photo.png")), 4)))
"""
    assert bare_python(script, folder).strip() == ascii(seeing.ask("Who?", seeing.compress(noise()), 4))


def test_the_regions_are_the_tokens_that_were_kept(vlm):
    model = tiny.make_model(vlm)
    picture, wanted = model.layout.tokenize(noise()), 16 + 4 * 2 + 3  # the second tile's third row
    at, scores = np.flatnonzero(picture.is_patch)[wanted], model.compressor.picture_selector.scores
    model.compressor.picture_selector.scores = lambda *given: scores(*given).index_fill(0, torch.tensor(at), 1e3)
    regions = find_regions(model, picture, ratio=47)
    assert regions.tiles.shape == (8, 8) and regions.tiles[2, 7] == 1 and regions.tiles.sum() + regions.whole.sum() <= 2


def test_the_command_line_takes_image_files(run, folder):  # noqa: F811
    def ask(*given, **options):
        return run(f"ask --model {folder} --max_new_tokens 4", *given, "Who?", **options)[:2]

    model = AutoModel.from_pretrained(folder)
    Path("photo.png").write_bytes(saved(noise()))
    Path("other.png").write_bytes(saved(noise(seed=1)))
    assert run(f"compress --model {folder} photo.png")[0] == 0
    assert_close(model.load_memory("photo.png.memory").slots, model.compress(noise()).slots)
    assert ask("photo.png.memory") == ask("--ratio", 8, "photo.png") != ask("other.png")
    assert ask("-", stdin=saved(noise())) == ask("photo.png") == ask("--ratio", 1, "photo.png")
    assert ask("photo.png", "a.txt")[0] == 0
    for name in ("kept.png", "kept.png", "kept.svg", "kept.svg"):
        assert run(f"inspect --model {folder} photo.png -o {name}")[0] == 0
    assert run(f"inspect --model {folder} photo.png -o other.png")[0] == 1
    chat = f"chat --model {folder} --history talk --budget 256 --max_new_tokens 2"
    assert [run(chat, name, stdin=b"hello\n")[0] for name in ("photo.png", "photo.png", "other.png")] == [0, 0, 1]
    assert "is an image" in run(f"summarize --model {folder} photo.png")[2]


def inline(data, **options):
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(data).decode()}", **options},
    }


def test_the_server_compresses_an_inline_image_once(seeing):
    inputs = seeing.prepare_inputs([{"role": "user", "content": [seeing.compress(noise()), "the mill?"]}])
    expected = seeing.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    with served(seeing) as server:
        images = [inline(saved(noise())), inline(saved(noise(), "BMP")), inline(saved(noise(seed=1)))]
        replies = [server.chat([image, "the mill?"]) for image in images]
        assert replies[0].choices[0].message.content == seeing.layout.text(expected.tolist())
        assert [reply.usage.prompt_tokens_details.cached_tokens >= 94 for reply in replies] == [False, True, False]
        assert server.chat([inline(saved(noise()), detail="low")]).usage.prompt_tokens_details.compressed_tokens == 19
        refused = {
            "must be inline": [{"type": "image_url", "image_url": {"url": f"{server.url}/health"}}],
            "not base64": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,A"}}],
            "damaged": [inline(random.Random(0).randbytes(99))],
            "pixels": [inline(claiming(12_000))],
            "32 images": images * 11,
        }
        for cause, parts in refused.items():
            with pytest.raises(openai.BadRequestError, match=cause):
                server.chat(parts)
