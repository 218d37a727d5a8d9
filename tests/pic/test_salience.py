import random

import numpy as np
import pytest
import torch
from transformers import AutoModel

from pic_compressor import training
from pic_compressor.data import Passage, Question
from pic_compressor.training.salience import answer_targets

from . import tiny

OTHERS = [word for word in tiny.WORDS if word != "river"]


def marked(seed):
    """The answer lies at a random place, and is no rarer than the words around it."""
    rng = random.Random(seed)
    words = rng.choices(OTHERS, k=40)
    words.insert(rng.randrange(4, 36), "river")
    return Passage(" ".join(words), [Question("What follows?", ["river"])])


def make(base):
    return tiny.make_model(base, trained=False, carrier="embeddings", salience="learned", segment_size=256)


@pytest.fixture(scope="module")
def fitted(base):
    model = make(base)
    training.fit_salience(model, [marked(seed) for seed in range(48)])
    return model


def test_learned_salience_keeps_the_answers_of_new_passages(base, fitted):
    unseen = [marked(seed) for seed in range(100, 130)]
    assert len(training.within_reach(fitted, unseen, 1)) == 30
    assert len(training.within_reach(make(base), unseen, 1)) < 15
    answer = fitted.embed(fitted.layout.ids(" river"))
    for memory in fitted.compress([passage.text for passage in unseen]):
        assert torch.cdist(answer, memory.embeddings).amin(dim=1).max() < 1e-2


def test_the_scorer_is_saved_exactly_and_later_training_leaves_it_alone(fitted, tmp_path):
    fitted.save_pretrained(tmp_path)
    loaded, text = AutoModel.from_pretrained(tmp_path), marked(200).text
    loaded.round_weights()
    assert loaded.compress(text).spans == fitted.compress(text).spans
    assert torch.equal(loaded.compress(text).salience, fitted.compress(text).salience)
    assert not any(p.requires_grad for model in (fitted, loaded) for p in model.compressor.scorer.parameters())


def test_a_segments_salience_does_not_depend_on_its_batch(base):
    model = tiny.make_model(base, salience="learned")
    segments = model.counted_segments(model.layout.tokenize(tiny.text(300)), 90)
    scorer, embed = model.compressor.scorer, model.reader.embed
    assert len(segments) > 16 and len({len(segment.ids) for segment in segments}) > 1
    for segment, together in zip(segments, scorer.salience(segments, embed), strict=True):
        np.testing.assert_allclose(together, scorer.salience([segment], embed)[0], atol=1e-5)


def test_targets_peak_on_the_answer_and_sum_to_its_length(fitted):
    passage = Passage("a " * 20 + "~" + " a" * 20, [Question("What?", ["~"]), Question("Who?", ["absent"])])
    tokens = fitted.layout.tokenize(passage.text)
    targets = answer_targets(tokens, passage)
    assert tokens.starts[targets.argmax()] == 40 and targets.sum() == pytest.approx(1 / 2)
    assert answer_targets(fitted.layout.tokenize("~"), passage).tolist() == pytest.approx([1 / 2])


def test_salience_that_cannot_be_learned_is_refused(base):
    with pytest.raises(ValueError, match="word for word"):
        training.fit_salience(make(base), [Passage("the mill", [Question("Is it?", ["yes"])])])
    with pytest.raises(ValueError, match="salience='learned'"):
        training.fit_salience(tiny.make_model(base), [marked(0)])
