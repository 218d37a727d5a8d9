import random

import numpy as np
import pytest
import torch
from transformers import AutoModel

from pic_compressor import training
from pic_compressor.data import Passage, Question
from pic_compressor.model.hub.card import round_weights
from pic_compressor.model.inputs.salience import word_means
from pic_compressor.model.inputs.segments import Tokens
from pic_compressor.training.salience import answer_targets

from . import tiny

OTHERS = [word for word in tiny.WORDS if word != "river"]


def marked(seed):
    """The answer lies at a random place, and is no rarer than the words around it."""
    rng = random.Random(seed)
    words = rng.choices(OTHERS, k=40)
    words.insert(rng.randrange(4, 36), "river")
    return Passage(" ".join(words), [Question("What follows?", ["river"])])


def make(base, form="corrected"):
    return tiny.make_model(base, trained=False, carrier="embeddings", form=form, salience="learned", segment_size=256)


@pytest.fixture(scope="module")
def fitted(base):
    model = make(base)
    training.fit_salience(model, [marked(seed) for seed in range(48)])
    return model


def test_learned_salience_keeps_the_answers_of_new_passages(base, fitted):
    def keeps(model):
        answer = model.embed(model.layout.ids(" river"))
        memories = model.compress([marked(seed).text for seed in range(100, 130)])
        return sum(bool(torch.cdist(answer, memory.embeddings).amin(dim=1).max() < 1e-2) for memory in memories)

    assert keeps(fitted) == 30 and keeps(make(base)) < 15


def test_a_word_is_scored_whole_with_the_space_before_a_number():
    tokens = Tokens("in 1874, Tessel", list(range(7)), [0, 2, 3, 5, 7, 8, 12])
    assert word_means(tokens, np.array([1.0, 0, 3, 6, 5, 2, 6])).tolist() == [1, 3, 3, 3, 5, 4, 4]


def test_the_scorer_is_saved_exactly_and_later_training_leaves_it_alone(fitted, tmp_path):
    fitted.save_pretrained(tmp_path)
    loaded, text = AutoModel.from_pretrained(tmp_path), marked(200).text
    round_weights(loaded)
    assert loaded.compress(text).spans == fitted.compress(text).spans
    assert torch.equal(loaded.compress(text).salience, fitted.compress(text).salience)
    assert not any(p.requires_grad for model in (fitted, loaded) for p in model.compressor.scorer.parameters())


def test_a_segments_salience_does_not_depend_on_its_batch(base):
    model = tiny.make_model(base, salience="learned")
    segments = model.compressor.counted_segments(model.layout.tokenize(tiny.text(300)), 90)
    scorer, embed = model.compressor.scorer, model.reader.embed
    assert len(segments) > 16 and len({len(segment.ids) for segment in segments}) > 1
    apart = np.concatenate([scorer.salience([segment], embed) for segment in segments])
    np.testing.assert_allclose(scorer.salience(segments, embed), apart, atol=1e-5)


def test_targets_peak_on_the_answer_and_count_the_questions_rare_words_near_it(base):
    model = make(base)
    model.compressor.rarity[model.layout.ids("^")] = 9
    tokens = model.layout.tokenize("^" + " a" * 20 + " ^ ~" + " a" * 20)
    absent = Question("Who?", ["absent"])
    plain, cued = (answer_targets(model, tokens, [Question(asked, ["~"]), absent]) for asked in ("What?", "^?"))
    assert tokens.text[tokens.starts[plain.argmax()]] == "~" and plain.sum() == pytest.approx(3 / 2)
    assert (cued - plain).sum() == pytest.approx(0.25 / 2) and cued[0] == 0
    assert answer_targets(model, model.layout.tokenize("~"), [Question("What?", ["~"])]).tolist() == [1]


def test_slots_that_bring_their_context_spend_nothing_on_an_answers_neighbours(base):
    model = make(base, "states")
    targets = answer_targets(model, model.layout.tokenize(" a a ~ a a"), [Question("What?", ["~"])])
    assert targets.sum() == targets.max() == 1


def test_salience_that_cannot_be_learned_is_refused(base):
    with pytest.raises(ValueError, match="word for word"):
        training.fit_salience(make(base), [Passage("the mill", [Question("Is it?", ["yes"])])])
    with pytest.raises(ValueError, match="salience='learned'"):
        training.fit_salience(tiny.make_model(base), [marked(0)])
