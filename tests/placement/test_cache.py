import numpy as np
import pytest

from hybrid_moe.placement.cache import CachePolicy

EXPERTS, PICKS = 600, 40


def replay(slots, tokens):
    """Hits and copies for each token."""
    policy, held, found = CachePolicy(EXPERTS), np.arange(EXPERTS) < slots, []
    for picks in tokens:
        policy.observe(picks)
        new, old = policy.advise(held, np.zeros_like(held), cost=0.6, most=10)
        assert len(new) <= len(old) <= 10 and held[old].all() and not held[new].any()
        found.append((held[picks].sum(), len(new)))
        held[new], held[old[: len(new)]] = True, False
    return np.array(found).T


def draw(seed, among, count):
    rng = np.random.default_rng(seed)
    return [rng.choice(among, PICKS, replace=False) for _ in range(count)]


def test_it_follows_a_change_of_topic():
    hits, _ = replay(100, draw(0, np.arange(200, 290), 150) + draw(1, np.arange(400, 490), 150))
    assert hits[100:150].mean() == hits[250:].mean() == PICKS and hits[150] < 10


def test_routing_that_does_not_repeat_gets_next_to_no_copies():
    assert replay(150, draw(2, EXPERTS, 400))[1, 100:].mean() < 0.5


@pytest.mark.parametrize("slots", [0, 1, 20])
def test_a_cache_smaller_than_a_tokens_picks_does_not_thrash(slots):
    hits, copies = replay(slots, [np.arange(300, 300 + PICKS)] * 100)
    assert hits[-1] == copies.sum() == slots
