"""Tiny random models, and text for them."""

import random
from importlib.metadata import distribution
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from pic_compressor import PicCompressorConfig, PicCompressorModel
from pic_compressor.data import Passage, Question
from pic_compressor.training.preparation import start_prompt

FORMAT_1 = Path(__file__).with_name("format-1")  # files as a release wrote them, and the decoder they are bound to
STORED_BASE = str(FORMAT_1 / "base")
SENTENCE = "the a of and in river Maple bridge 1874 harbour Tessel opened north mill 42 copper was by lantern"
WORDS = SENTENCE.split()
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def text(words, seed=0):
    rng = random.Random(seed)
    return " ".join(rng.choice(WORDS) + rng.choice([""] * 8 + ["."]) for _ in range(words))


def passages(count):
    texts = [text(20 + i % 9, i) for i in range(count)]
    return [
        Passage(t, [Question(f"What follows {a}?", [b]) for a, b in (t.split()[:2], t.split()[5:7])]) for t in texts
    ]


def make_tokenizer(size=320, template=TEMPLATE):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<|pad|>", "<|im_start|>", "<|im_end|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([text(500)], trainer)
    tokenizer.add_tokens(["<tool_call>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", pad_token="<|pad|>", chat_template=template
    )


def tokenizer_with(template):
    """With a published chat template, as trl ships it."""
    path = distribution("trl").locate_file(f"trl/chat_templates/{template}.jinja")
    tokenizer = make_tokenizer(template=path.read_text())
    tokenizer.bos_token = "<|im_start|>"
    return tokenizer


def make_decoder(architecture="qwen2", seed=0, **settings):
    sizes = dict(vocab_size=328, hidden_size=32, intermediate_size=48, num_hidden_layers=3, head_dim=8)
    heads = dict(num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=512, initializer_range=0.2)
    special = dict(bos_token_id=1, eos_token_id=2, pad_token_id=0)
    torch.manual_seed(seed)
    config = AutoConfig.for_model(architecture, **sizes | heads | special | settings)
    return vary_constants(AutoModelForCausalLM.from_config(config))


def vary_constants(decoder):
    """Gives values to the biases and norms, which start as zeros and ones."""
    with torch.no_grad():
        for name, parameter in decoder.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(std=8 if "k_proj" in name else 0.2)  # Qwen2's key biases are large
            elif "norm" in name:
                parameter.uniform_(0.5, 1.5)
    return decoder.eval()


def save_base(folder, architecture="qwen2", tokenizer=None, **settings):
    make_decoder(architecture, **settings).save_pretrained(folder)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return str(folder)


def make_model(base, trained=True, **settings):
    """With `trained`, every weight that starts at zero is given a value, so that no path hides."""
    torch.manual_seed(1)
    model = PicCompressorModel(PicCompressorConfig(base_model=base, **{"segment_size": 24, "lora_rank": 4, **settings}))
    if trained:
        start_prompt(model)
        with torch.no_grad():
            model.compressor.rarity.uniform_(0, 6)
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter.add_(torch.randn_like(parameter) * 0.05)
    return model


def hard_weights(model):
    """What learns outside training mode, where cells are chosen outright and their scores get no gradient."""
    return [p for name, p in model.compressor.named_parameters() if p.requires_grad and not name.endswith("_score")]
