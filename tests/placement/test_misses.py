import numpy as np
import pytest

from hybrid_moe.placement.misses import quotas
from hybrid_moe.placement.streaming import Costs


def taken(link, beside, alone, share="auto"):
    return quotas(Costs(1e-9 / link, (1,), (1e-9 / beside,), 1e-9 / alone), 20 << 20, 64, share)


def test_the_share_follows_the_speeds_of_both_at_once():
    assert taken(46, 50, 55)[64] == pytest.approx(64 * 35 / (35 + 50), abs=1) and taken(46, 50, 55)[1] == 0
    assert not taken(25, 35, 60).any()  # the RAM is the limit either way
    assert (taken(50, 3, 3)[:9] == np.arange(9)).all()


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_a_given_share_is_kept(share):
    assert np.abs(taken(46, 87, 116, share) - share * np.arange(65)).max() <= 0.5


def test_small_experts_stay_with_a_cpu_that_is_faster_than_the_link():
    costs = Costs(1 / 36e9, (1,), (1 / 43e9,), 1 / 51e9)
    assert not quotas(costs, 2_650_000, 8, "auto").any()
