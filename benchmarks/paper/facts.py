"""A generated language of facts, and a decoder for it, so small that the paper's plain form learns in minutes.

A document states a value for each of eight topics, in random order and wording. A question names a topic.
"""

import random
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from tqdm.auto import trange
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from pic_compressor.data import Passage, Question
from pic_compressor.model.inputs.layout import QUESTION_LEAD
from pic_compressor.model.modeling_pic import REBUILD_START

TOPIC_WORDS = "colour town year owner metal price river animal"
TOPICS = TOPIC_WORDS.split()
VALUES = 8  # for each topic
WORDINGS = (
    "the {topic} is {value} .",
    "its {topic} was given as {value} once .",
    "{value} is said to be the {topic} .",
    "as for the {topic} , we know it is {value} .",
)
START, END, UNKNOWN = "<s>", "</s>", "<unk>"
SIZES = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 4}
STEPS, BATCH, RATE = 800, 16, 2e-3
RECALL_WEIGHT = 10  # of a value that is stated again, which other tokens would drown out


def draw_facts(rng: random.Random, count: int = len(TOPICS)) -> list[tuple[str, str]]:
    return [(topic, f"{topic}{rng.randrange(VALUES)}") for topic in rng.sample(TOPICS, count)]


def tell(facts: list[tuple[str, str]], rng: random.Random) -> str:
    return " ".join(rng.choice(WORDINGS).format(topic=t, value=v) for t, v in rng.sample(facts, len(facts)))


def passage(rng: random.Random, count: int = len(TOPICS)) -> Passage:
    facts = draw_facts(rng, count)
    return Passage(tell(facts, rng), [Question(f"{topic} ?", [value]) for topic, value in facts])


def told_twice(rng: random.Random, count: int = len(TOPICS)) -> str:
    """A text whose second half can be predicted from its first."""
    facts = draw_facts(rng, count)
    return f"{tell(facts, rng)} {tell(facts, rng)}"


def lesson(rng: random.Random, count: int) -> str:
    """What the decoder learns from: a document that is asked about, repeated, or told again."""
    document = passage(rng, count)
    asked = "".join(f"{QUESTION_LEAD} {q.text} {q.answers[0]} {END}" for q in document.questions)
    tails = [asked, asked, f"{REBUILD_START} {document.text}"]
    return f"{START} " + rng.choice([*(document.text + tail for tail in tails), told_twice(rng, count)])


def make_tokenizer() -> PreTrainedTokenizerFast:
    frame = " ".join([*WORDINGS, QUESTION_LEAD, REBUILD_START, "?"]).format(topic="", value="").split()
    words = dict.fromkeys([START, END, UNKNOWN, *frame, *TOPICS, *(f"{t}{n}" for t in TOPICS for n in range(VALUES))])
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, UNKNOWN))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=START, eos_token=END, pad_token=UNKNOWN)


def train_decoder(folder: Path) -> None:
    torch.manual_seed(0)
    tokenizer, rng = make_tokenizer(), random.Random("decoder")
    settings = {"bos_token_id": 0, "eos_token_id": 1, "initializer_range": 0.1, "tie_word_embeddings": True}
    decoder = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **settings, **SIZES))
    first_value = len(tokenizer) - len(TOPICS) * VALUES
    optimizer = torch.optim.AdamW(decoder.parameters(), betas=(0.9, 0.98))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, STEPS, pct_start=0.1, cycle_momentum=False)
    for step in trange(STEPS, desc="Training the small decoder"):
        # Looking a fact up is learnt far sooner from short documents, so long ones come in gradually.
        count = rng.randint(2, min(len(TOPICS), 3 + int(20 * (step / STEPS) ** 2)))
        ids = tokenizer([lesson(rng, count) for _ in range(BATCH)], padding=True, return_tensors="pt").input_ids
        is_recall = (ids[:, :, None] == ids[:, None]).tril(-1).any(dim=-1) & (ids >= first_value)
        weights = torch.where(is_recall, RECALL_WEIGHT, ids != tokenizer.pad_token_id)[:, 1:]
        losses = torch.nn.functional.cross_entropy(decoder(ids).logits[:, :-1].mT, ids[:, 1:], reduction="none")
        ((losses * weights).sum() / weights.sum()).backward()
        torch.nn.utils.clip_grad_norm_(decoder.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    tokenizer.save_pretrained(folder)
    decoder.save_pretrained(folder)
