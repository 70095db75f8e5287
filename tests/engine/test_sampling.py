import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from hybrid_moe import HybridMoeError
from hybrid_moe.engine.sampling import Sampler


@pytest.mark.parametrize(
    ("vocabulary", "temperature", "top_k", "top_p"),
    [
        (12, 1.0, 0, 1.0),
        (12, 2.0, 99, 0.7),
        (5000, 0.7, 20, 0.9),
        (3001, 0.3, 2000, 0.8),
        (2100, 5.0, 3, 1.0),
        (9, 1.0, 0, 0.0),
    ],
)
def test_draws_follow_the_distribution_of_transformers(vocabulary, temperature, top_k, top_p):
    logits = 2 * torch.randn(1, vocabulary, generator=torch.Generator().manual_seed(vocabulary))
    logits[0, -1] = logits.max() - 0.1  # past the last whole row of columns
    scores = logits
    for warp in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or vocabulary), TopPLogitsWarper(top_p)):
        scores = warp(None, scores)
    sample, expected = Sampler(temperature, top_k, top_p, seed=0), scores.softmax(-1)[0].numpy()
    found = np.bincount([sample(logits) for _ in range(3000)], minlength=vocabulary) / 3000
    assert not found[expected == 0].any()
    assert np.abs(found - expected).max() < 0.03


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_give_no_token(temperature, bad):
    with pytest.raises(HybridMoeError, match="not finite"):
        Sampler(temperature)(torch.tensor([[1.0, bad, 2.0]]))
