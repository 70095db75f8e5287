import itertools

import numpy as np

from hybrid_moe.placement.streaming import Costs, choose_streamed, ring_shape

COSTS = Costs(link=2.0, rows=(1, 16, 128), cpu=(1.0, 2.5, 11.0))


def seconds(counts, streamed, mail):
    left = np.delete(counts, list(streamed))
    return max(COSTS.on_cpu(left).sum(), COSTS.link * len(streamed)) + mail * COSTS.link * left.any()


def test_no_other_split_ends_sooner():
    rng = np.random.default_rng(0)
    for _ in range(40):
        counts, mail = rng.integers(0, rng.choice([3, 30, 600]), 7), rng.choice([0, 1, 4])
        splits = (split for size in range(8) for split in itertools.combinations(range(7), size))
        chosen = choose_streamed(COSTS, counts, 1, mail)
        assert counts[chosen].all()
        assert seconds(counts, chosen, mail) <= min(seconds(counts, split, mail) for split in splits) + 1e-9


def test_the_ring_stays_small_whatever_the_experts_weigh():
    for mebibytes, experts in [(2.3, 128), (22, 256), (84, 256), (87, 8)]:
        groups, size = ring_shape(int(mebibytes * 2**20), experts)
        assert groups >= 2 and 0 < groups * size * mebibytes <= 256
