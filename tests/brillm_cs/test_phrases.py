"""The prior's phrases against counting by hand, and how they are stored."""

import pytest
import torch
from torch.testing import assert_close

from modeling_brillm_cs import BrillmCsConfig
from modeling_brillm_cs.links import pack, unpack
from modeling_brillm_cs.phrases import Phrases, count_paths, passage_numbers

from . import reference
from .conftest import VOCAB, random_tokens

TOKENS, PASSAGES = random_tokens(900) // 4, torch.arange(900) // 100


def spelt_out(keys, counts):
    paths = [(token,) for token in range(VOCAB)]
    for key in keys.tolist():
        paths.append((*paths[key // VOCAB], key % VOCAB))
    return dict(zip(paths[VOCAB:], counts.tolist(), strict=True))


@pytest.mark.parametrize("complete", [2, 4])
def test_short_paths_are_all_kept_and_longer_ones_that_two_documents_share(complete):
    def kept(limit):
        config = BrillmCsConfig(vocab_size=VOCAB, complete_order=complete, max_phrases=limit)
        return spelt_out(*count_paths(TOKENS, PASSAGES, config))

    by_hand = reference.documents_with(list(zip(TOKENS.tolist(), PASSAGES.tolist(), strict=True)))
    expected = {gram: count for gram, count in by_hand.items() if len(gram) <= complete or count > 1}
    assert kept(10_000) == expected
    for limit in (0, 40, 200):
        assert kept(limit).items() < expected.items() and limit / 2 <= sum(len(g) > 2 for g in kept(limit)) <= limit


def test_a_document_begins_at_the_end_token_and_a_long_one_is_cut():
    tokens = torch.full((640,), 5).index_fill(0, torch.tensor([0, 3]), 1)
    assert passage_numbers(tokens, 1)[:15].tolist() == [1] * 3 + [2] * 10 + [3] * 2


@pytest.mark.parametrize("complete", [2, 4])
def test_leaving_a_phrase_out_equals_never_counting_it(complete, backend):
    config = BrillmCsConfig(vocab_size=VOCAB, complete_order=complete)
    text = torch.cat([TOKENS, TOKENS[200:205]])
    without, whole = (
        Phrases.from_counts(*count_paths(text[:end], torch.arange(end) // 100, config), config) for end in (900, 905)
    )
    recent, target = text[None, -5:-1], text[None, -1:]
    own = whole.mass(whole.links.find(whole.contexts(recent), target))
    assert own.all()
    assert_close(whole.describe(whole.contexts(recent), own), without.describe(without.contexts(recent)))


@pytest.mark.parametrize("seed", range(3))
def test_packed_paths_come_back_whole_and_damage_is_named(seed):
    generator = torch.Generator().manual_seed(seed)
    keys = torch.randint(46_340 * 10 ** (3 * seed), (5000,), generator=generator).unique()
    counts = torch.randint(1, 2**31, keys.shape, generator=generator)
    packed = pack(keys, counts, 46_340)
    assert_close(unpack(packed, len(keys), 46_340), (keys, counts.int()))
    with pytest.raises(ValueError, match="damaged"):
        unpack(packed[:-99], len(keys), 46_340)
