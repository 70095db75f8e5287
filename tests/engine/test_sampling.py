import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from hybrid_moe import HybridMoeError
from hybrid_moe.engine.sampling import Logits, Sampler, likelihood, make_sampler, summarize_blocks


def as_from_a_gpu(scores, temperature=1.0):
    peaks, masses = summarize_blocks(scores, torch.tensor([temperature])).unbind(1)
    return Logits(scores, peaks, masses, temperature)


@pytest.mark.parametrize(
    ("vocabulary", "temperature", "top_k", "top_p"),
    [
        (12, 1.0, 0, 1.0),
        (12, 2.0, 99, 0.7),
        (9000, 0.7, 20, 0.9),
        (3001, 0.3, 2000, 0.8),
        (2100, 5.0, 3, 1.0),
        (9, 1.0, 0, 0.0),
        (20000, 0.4, 0, 1.0),
        (20000, 0.4, 0, 0.8),
        (20000, 3.0, 0, 0.3),
        (50000, 2.0, 0, 0.9),
        (20000, 3.0, 900, 1.0),
    ],
)
def test_draws_follow_the_distribution_of_transformers(vocabulary, temperature, top_k, top_p):
    logits = 2 * torch.randn(1, vocabulary, generator=torch.Generator().manual_seed(vocabulary))
    logits[0, -1] = logits.max() - 0.1  # in the last block, which is not whole
    scores = logits
    for warp in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or vocabulary), TopPLogitsWarper(top_p)):
        scores = warp(None, scores)
    sample, expected = Sampler(temperature, top_k, top_p, seed=0), scores.softmax(-1)[0].numpy()
    ways = [Logits(logits), as_from_a_gpu(logits, temperature), as_from_a_gpu(logits, 9.0)]
    found = np.bincount([sample(way) for way in ways * 1000], minlength=vocabulary) / 3000
    assert not found[expected == 0].any()
    assert np.abs(found - expected).max() < 0.03
    by_rank = np.argsort(-expected)
    assert np.abs((found - expected)[by_rank].cumsum()).max() < 0.03  # this also tells for a flat distribution


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_give_no_token(temperature, bad):
    scores = torch.zeros(1, 2000).index_fill(1, torch.tensor(700), bad)
    for logits in (Logits(scores), as_from_a_gpu(scores)):
        with pytest.raises(HybridMoeError, match="not finite"):
            Sampler(temperature, top_k=3)(logits)


def test_greedy_takes_the_first_of_the_likeliest():
    scores = torch.zeros(1, 2000).index_fill(1, torch.tensor([700, 701, 1999]), 1)
    assert Sampler()(Logits(scores)) == Sampler()(as_from_a_gpu(scores)) == 700


@pytest.mark.parametrize("min_p", [0.9, 0.01])
def test_min_p_in_a_large_vocabulary(min_p):
    scores = torch.randn(1, 30000, generator=torch.Generator().manual_seed(0))
    sample = Sampler(1, min_p=min_p, seed=0)
    drawn = scores[0, [sample(as_from_a_gpu(scores)) for _ in range(300)]]
    assert min_p <= (drawn.min() - scores.max()).exp() < min_p + 0.11


def test_min_p_drops_what_is_far_below_the_likeliest():
    sample, logits = Sampler(1, min_p=0.3, seed=0), Logits(torch.tensor([[0.5, 0.14, 0.2, 0.16]]).log())
    assert {sample(logits) for _ in range(200)} == {0, 2, 3}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"presence_penalty": 1.5}, [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 1.25}, [0, 1, 0, 1, 2]),
        ({"logit_bias": {0: -100, 2: 2.5}}, [2] * 5),
    ],
)
def test_penalties_count_new_tokens_only(options, expected):
    sample = make_sampler(options, [0, 0, 1], 3)
    assert [sample(Logits(torch.tensor([[4.0, 3.0, 1.6]]))) for _ in range(5)] == expected


def test_likelihoods_are_the_log_softmax():
    scores = 30 * torch.randn(999, generator=torch.Generator().manual_seed(0))
    found, expected = likelihood(scores.numpy(), 7, 4), scores.double().log_softmax(0)
    assert found.chosen == pytest.approx(expected[7].item(), abs=1e-4)
    assert [token for token, _ in found.top] == expected.topk(4).indices.tolist()


@pytest.mark.parametrize("filters", [{"temperature": 0}, {"temperature": 0.8}, {"temperature": 0.8, "top_p": 0.9}])
def test_penalties_keep_the_gpus_summaries_true_and_the_scores_as_they_were(filters):
    scores = 4 * torch.randn(1, 3000, generator=torch.Generator().manual_seed(0))
    original = scores.clone()
    peaks, masses = summarize_blocks(scores, torch.tensor([0.8])).unbind(1)
    options = {"seed": 1, "repetition_penalty": 1.3, "frequency_penalty": 0.7, "logit_bias": {2999: 9}, **filters}
    summarized = make_sampler(options, scores[0].topk(3).indices.tolist(), 3000)
    plain = make_sampler(options, scores[0].topk(3).indices.tolist(), 3000)
    tokens = [summarized(Logits(scores, peaks, masses, 0.8)) for _ in range(60)]
    assert tokens == [plain(Logits(scores)) for _ in range(60)]
    assert len(set(tokens)) > 8
    assert torch.equal(scores, original)
