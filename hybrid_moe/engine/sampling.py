"""Chooses the next token, in a time that hardly depends on the settings.

The vocabulary is cut into blocks. The GPU finds each block's highest score and its share of the softmax, so the host
mostly reads those and a few blocks. The host's part uses NumPy, since torch's threads would spin against our workers.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpu_kernels.layout import ceil_div
from hybrid_moe.errors import HybridMoeError

_BLOCK = 256
_HEAD_BLOCKS = 48  # that are searched for the nucleus, before the whole vocabulary is
_SCANNED_BLOCKS = 32  # at a time, to tell whether a token is in the nucleus
_MAX_SORTED_TOKENS = 512
_LEAST_TEMPERATURE = 1e-9


class NotFiniteError(HybridMoeError):
    """A pass overflowed."""

    def __init__(self) -> None:
        super().__init__("The model's output is not finite. Its weights are probably damaged: download them again.")


class Logits(NamedTuple):
    """One token's, in RAM. Sampling works out `peaks` and `masses` itself if the GPU has not."""

    scores: Tensor  # float32 [1, vocabulary]
    peaks: Tensor | None = None  # [1, blocks]: each block's highest score, or NaN if it has one
    masses: Tensor | None = None  # [1, blocks]: each block's sum of exp((score - peak) / temperature)
    temperature: float = 1.0  # of `masses`

    def at_temperature(self, temperature: float) -> "Logits":
        return Logits(self.scores, self.peaks, self.masses, temperature)


def block_count(vocabulary: int) -> int:
    return ceil_div(vocabulary, _BLOCK)


def summarize_blocks(scores: Tensor, temperatures: Tensor) -> Tensor:
    """[rows, 2, blocks]: the `peaks` and `masses` of `Logits`, from scores [rows, vocabulary]."""
    padded = torch.nn.functional.pad(scores, (0, -scores.shape[1] % _BLOCK), value=-torch.inf)
    blocks = padded.view(len(scores), -1, _BLOCK)
    peaks = blocks.amax(2)
    masses = (blocks - peaks[:, :, None]).div_(temperatures[:, None, None]).exp_().sum(2)
    return torch.stack([peaks, masses], 1)


def _by_block(reduction: np.ufunc, values: np.ndarray) -> np.ndarray:
    return reduction.reduceat(values, np.arange(0, len(values), _BLOCK))


def _highest(scores: np.ndarray, count: int) -> np.ndarray:
    """Indices in rising order. A NaN counts as the highest score."""
    if count >= len(scores):
        return np.arange(len(scores))
    return np.sort(np.argpartition(scores, -count)[-count:])


def _tokens_of(blocks: np.ndarray, vocabulary: int) -> np.ndarray:
    tokens = (blocks[:, None] * _BLOCK + np.arange(_BLOCK)).ravel()
    return tokens[tokens < vocabulary]


def _likeliest(logits: Logits) -> int:
    """In few calls: the GPU idles meanwhile, and the workers have pushed NumPy's code out of the caches."""
    scores = logits.scores.numpy()[0]
    first = 0
    if logits.peaks is not None:
        first = _BLOCK * int(logits.peaks.numpy().argmax())
        scores = scores[first : first + _BLOCK]
    best = int(scores.argmax())
    if not math.isfinite(scores.item(best)):
        raise NotFiniteError
    return first + best


def likeliest_and_probability(logits: Logits) -> tuple[int, float]:
    """The probability is 0 if the logits are not finite."""
    try:
        token = _likeliest(logits)
    except NotFiniteError:
        return 0, 0.0
    scores = logits.scores.numpy()[0]
    if logits.peaks is None or logits.masses is None or logits.temperature != 1:
        total = np.exp(scores - scores[token]).sum()
    else:
        total = (logits.masses.numpy() * np.exp(logits.peaks.numpy() - scores[token])).sum()
    return token, float(1 / total)


def _locate(weights: np.ndarray, fraction: float) -> tuple[int, float]:
    """The index at which that fraction of the weights' sum is reached, and the fraction of its own weight."""
    bounds = weights.cumsum(dtype=np.float64)
    target = min(fraction, 1 - 1e-12) * bounds[-1]
    index = int(np.searchsorted(bounds, target, side="right"))
    return index, max(0.0, 1 - (bounds[index] - target) / weights[index])


def _draw(weights: np.ndarray, fraction: float) -> int:
    """As `_locate`, in two levels, since a running sum over a whole vocabulary is slow."""
    block, fraction = _locate(_by_block(np.add, weights), fraction)
    return block * _BLOCK + _locate(weights[block * _BLOCK : (block + 1) * _BLOCK], fraction)[0]


class _Blocks(NamedTuple):
    """One token's logits, with weights in proportion to the probabilities."""

    scores: np.ndarray
    peaks: np.ndarray
    masses: np.ndarray  # each block's weight
    top: float  # the highest score, whose weight is 1


class Sampler:
    """Temperature, top-k, top-p and min-p, in the order of transformers. Each token takes one random number."""

    def __init__(
        self, temperature: float = 0, top_k: int = 0, top_p: float = 1, min_p: float = 0, seed: int | None = None
    ) -> None:
        self.temperature = temperature
        self.top_k = top_k
        self.top_p = top_p
        self.min_p = min_p
        self._rng = np.random.default_rng(seed)

    def __call__(self, logits: Logits) -> int:
        if self.temperature == 0 or self.top_k == 1:
            return _likeliest(logits)
        scores = logits.scores.numpy()[0]
        peaks = _by_block(np.maximum, scores) if logits.peaks is None else logits.peaks.numpy()[0]
        top = peaks.max()
        if not math.isfinite(top):
            raise NotFiniteError
        fraction = self._rng.random()

        if 0 < self.top_k <= _MAX_SORTED_TOKENS:
            near = _tokens_of(_highest(peaks, self.top_k), len(scores))
            tokens = near[_highest(scores[near], self.top_k)]
            weights = self._weights(scores[tokens], top)
            return self._draw_candidate(tokens, weights, weights.sum(), fraction)
        if 0 < self.top_k < len(scores):
            least = np.partition(scores, -self.top_k)[-self.top_k]
            weights = self._weights(scores, top) * (scores >= least)
            return self._redraw_until_kept(weights, _draw(weights, fraction), fraction)

        if logits.masses is not None and logits.temperature == self.temperature:
            masses = logits.masses.numpy()[0] * self._weights(peaks, top)
        else:
            masses = _by_block(np.add, self._weights(scores, top))
        blocks = _Blocks(scores, peaks, masses, top)
        if self.top_p == 1 and self.min_p == 0:
            return self._draw_unfiltered(blocks, fraction)
        token = self._draw_from_head(blocks, fraction)
        if token is not None:
            return token
        token = self._draw_unfiltered(blocks, fraction)
        if self._is_kept(blocks, token):
            return token
        return self._redraw_until_kept(self._weights(scores, top), token, fraction)

    def _weights(self, scores: np.ndarray, top: float) -> np.ndarray:
        """In proportion to the probabilities: the likeliest token's is 1."""
        weights = scores - top
        weights *= np.float32(1 / max(self.temperature, _LEAST_TEMPERATURE))
        return np.exp(weights, out=weights)

    def _draw_candidate(self, tokens: np.ndarray, weights: np.ndarray, total: float, fraction: float) -> int:
        """From few tokens, among which are all that the filters keep. `total` is the weight that top-p divides."""
        if self.top_p < 1:
            order = np.argsort(-weights, kind="stable")
            nucleus = order[: np.searchsorted(weights[order].cumsum(), self.top_p * total) + 1]
            tokens = tokens[nucleus]
            weights = weights[nucleus]
        return int(tokens[_locate(weights * (weights >= self.min_p), fraction)[0]])

    def _draw_unfiltered(self, blocks: _Blocks, fraction: float) -> int:
        block, fraction = _locate(blocks.masses, fraction)
        weights = self._weights(blocks.scores[block * _BLOCK : (block + 1) * _BLOCK], blocks.top)
        return block * _BLOCK + _locate(weights, fraction)[0]

    def _draw_from_head(self, blocks: _Blocks, fraction: float) -> int | None:
        """None unless the best blocks hold all tokens that the filters keep, as they mostly do."""
        scores, peaks, masses, top = blocks
        total = masses.sum()
        best = _highest(peaks, _HEAD_BLOCKS)
        floor = peaks[best].min(keepdims=True)  # no token of another block is higher
        min_p_drops_others = self._weights(floor, top)[0] < self.min_p
        if masses[best].sum() < self.top_p * total and not min_p_drops_others:
            return None
        tokens = _tokens_of(best, len(scores))
        tokens = tokens[scores[tokens] >= floor]
        weights = self._weights(scores[tokens], top)
        covered = weights.sum() >= self.top_p * total or min_p_drops_others
        if not covered or len(tokens) > _MAX_SORTED_TOKENS:
            return None
        return self._draw_candidate(tokens, weights, total, fraction)

    def _is_kept(self, blocks: _Blocks, token: int) -> bool:
        """By the filters. It reads scores only until the tokens that are no likelier outweigh what top-p drops."""
        scores, peaks, masses, top = blocks
        weight = self._weights(scores[token : token + 1], top)[0]
        if weight < self.min_p:
            return False
        dropped_weight = (1 - self.top_p) * masses.sum()
        no_likelier = masses * (peaks <= scores[token])  # by block, and at least
        for first in range(0, len(peaks), _SCANNED_BLOCKS):
            if no_likelier.sum() >= dropped_weight:
                return True
            end = first + _SCANNED_BLOCKS
            weights = self._weights(scores[first * _BLOCK : end * _BLOCK], top)
            weights *= weights <= weight
            no_likelier[first:end] = _by_block(np.add, weights)
        return False

    def _redraw_until_kept(self, weights: np.ndarray, token: int, fraction: float) -> int:
        """`token` was drawn from all `weights`. With no sort: one outside the nucleus rules out all less likely too."""
        retries = np.random.default_rng(int(fraction * 2**53))
        nucleus_weight = self.top_p * weights.sum()
        if self.min_p:
            weights *= weights >= self.min_p
            if not weights[token]:
                token = _draw(weights, retries.random())
        if self.top_p == 1:
            return token
        while True:
            weights *= weights > weights[token]
            likelier_weight = weights.sum()
            if likelier_weight < nucleus_weight or not likelier_weight:
                return token
            token = _draw(weights, retries.random())


def _with_new_summaries(logits: Logits, changed: np.ndarray, old_scores: np.ndarray) -> Logits:
    """After the scores of these tokens have changed. Only blocks whose peak may have moved are read again."""
    if logits.peaks is None or logits.masses is None:
        return Logits(logits.scores)
    scores = logits.scores.numpy()[0]
    peaks = logits.peaks.numpy().copy()
    masses = logits.masses.numpy().copy()
    temperature = np.float32(logits.temperature)

    their_blocks = changed // _BLOCK
    below_peak = np.stack([scores[changed], old_scores]) - peaks[0, their_blocks]
    new_weights, old_weights = np.exp(np.minimum(below_peak, 0) / temperature)
    masses[0] += np.bincount(their_blocks, new_weights - old_weights, masses.shape[1])

    blocks = np.flatnonzero(np.bincount(their_blocks[~(below_peak < 0).all(0)]))
    if len(blocks):
        values = np.full(len(blocks) * _BLOCK, -np.inf, np.float32)
        tokens = _tokens_of(blocks, len(scores))
        values[: len(tokens)] = scores[tokens]
        by_block = values.reshape(len(blocks), _BLOCK)
        new_peaks = by_block.max(1, keepdims=True)
        peaks[0, blocks] = new_peaks[:, 0]
        masses[0, blocks] = np.exp((by_block - new_peaks) / temperature).sum(1)
    return Logits(logits.scores, torch.from_numpy(peaks), torch.from_numpy(masses), logits.temperature)


class Penalized:
    """Changes the scores of tokens that have appeared, and of those with a bias, before `sample` sees them.

    As in transformers, `repetition` counts the prompt. As at OpenAI, `presence` and `frequency` do not.
    """

    def __init__(
        self,
        sample: Callable[[Logits], int],
        prompt: Sequence[int],
        vocabulary: int,
        *,
        repetition: float = 1,
        presence: float = 0,
        frequency: float = 0,
        bias: Mapping[int, float] | None = None,
    ) -> None:
        self._sample = sample
        self._repetition = repetition
        self._presence = presence
        self._frequency = frequency
        self._generated: set[int] = set()
        self._seen = np.zeros(vocabulary, bool)
        self._offsets = np.zeros(vocabulary, np.float32)
        for token, offset in (bias or {}).items():
            self._offsets[token] = offset
        if repetition != 1:
            self._seen[list(prompt)] = True
        self._changed = np.flatnonzero(self._seen | (self._offsets != 0))  # tokens whose scores may change

    def __call__(self, logits: Logits) -> int:
        scores = logits.scores.numpy()[0]
        changed = self._changed
        raw_scores = scores[changed]
        factors = np.where(raw_scores > 0, 1 / self._repetition, self._repetition)
        # In place and for a moment, since a copy of a whole vocabulary costs more than all the rest.
        scores[changed] = np.where(self._seen[changed], raw_scores * factors, raw_scores) + self._offsets[changed]
        try:
            token = self._sample(_with_new_summaries(logits, changed, raw_scores))
        finally:
            scores[changed] = raw_scores
        if not self._seen[token] and not self._offsets[token]:
            self._changed = np.append(changed, token)
        self._offsets[token] -= self._frequency
        if token not in self._generated:
            self._offsets[token] -= self._presence
        self._seen[token] = True
        self._generated.add(token)
        return token


def make_sampler(options: Mapping[str, Any], prompt: Sequence[int], vocabulary: int) -> Callable[[Logits], int]:
    """`options` have the names that they have in an OpenAI request."""
    names = ("temperature", "top_k", "top_p", "min_p", "seed")
    sample = Sampler(**{name: options[name] for name in names if name in options})
    repetition = options.get("repetition_penalty", 1)
    presence = options.get("presence_penalty", 0)
    frequency = options.get("frequency_penalty", 0)
    bias = options.get("logit_bias")
    if repetition == 1 and not (presence or frequency or bias):
        return sample
    return Penalized(
        sample, prompt, vocabulary, repetition=repetition, presence=presence, frequency=frequency, bias=bias
    )


class Likelihood(NamedTuple):
    """Log probabilities, before any penalty or temperature.

    Many may wait for a slow reader. The garbage collector, which stops every thread, does not walk arrays.
    """

    chosen: float
    top_ids: np.ndarray  # the likeliest first
    top_logprobs: np.ndarray

    @property
    def top(self) -> list[tuple[int, float]]:
        return list(zip(self.top_ids.tolist(), self.top_logprobs.tolist(), strict=True))


def likelihood(scores: np.ndarray, token: int, count: int) -> Likelihood:
    """Of one token, and of the `count` likeliest."""
    peak = scores.max()
    if not np.isfinite(peak):
        raise NotFiniteError
    log_total = float(peak + np.log(np.exp(scores - peak).sum(dtype=np.float64)))
    best = sorted(_highest(scores, count).tolist(), key=lambda index: -scores[index]) if count else []
    top_ids = np.array(best, np.int32)
    return Likelihood(float(scores[token]) - log_total, top_ids, scores[top_ids].astype(np.float64) - log_total)
