"""Chooses the next token. This uses NumPy, since torch's thread pool would spin against our workers."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpu_kernels.layout import ceil_div
from hybrid_moe.errors import HybridMoeError

_BLOCK = 256


class NotFiniteError(HybridMoeError):
    def __init__(self) -> None:
        super().__init__("The model's output is not finite. Its weights are probably damaged: download them again.")


class Logits(NamedTuple):
    """One token's, in RAM."""

    scores: Tensor  # float32 [1, vocabulary]
    peaks: Tensor | None = None  # see `block_peaks`. Sampling finds them itself if the GPU has not


def block_peaks(scores: Tensor) -> Tensor:
    """[rows, blocks]: the highest score of each block, or NaN if it has one."""
    padded = torch.nn.functional.pad(scores, (0, -scores.shape[1] % _BLOCK), value=-torch.inf)
    return padded.view(len(scores), -1, _BLOCK).amax(2)


def _best(scores: np.ndarray, count: int) -> np.ndarray:
    """Indices in rising order. A NaN counts as the highest score."""
    if count >= len(scores):
        return np.arange(len(scores))
    return np.sort(np.argpartition(scores, -count)[-count:])


def _likeliest(logits: Logits) -> int:
    """In few calls: the GPU idles meanwhile, and the workers have pushed NumPy's code out of the caches."""
    scores, first = logits.scores.numpy()[0], 0
    if logits.peaks is not None:
        first = _BLOCK * int(logits.peaks.numpy().argmax())
        scores = scores[first : first + _BLOCK]
    if not math.isfinite(scores.item(best := int(scores.argmax()))):
        raise NotFiniteError
    return first + best


class Sampler:
    def __init__(
        self, temperature: float = 0, top_k: int = 0, top_p: float = 1, min_p: float = 0, seed: int | None = None
    ) -> None:
        self.temperature, self.top_k, self.top_p, self.min_p = temperature, top_k, top_p, min_p
        self._rng = np.random.default_rng(seed)

    def _candidates(self, logits: Logits) -> np.ndarray:
        scores = logits.scores.numpy()[0]
        count = self.top_k or len(scores)
        if count >= ceil_div(len(scores), _BLOCK):
            return _best(scores, count)
        starts = np.arange(0, len(scores), _BLOCK)
        peaks = np.maximum.reduceat(scores, starts) if logits.peaks is None else logits.peaks.numpy()[0]
        near = (starts[_best(peaks, count), None] + np.arange(_BLOCK)).ravel()
        near = near[near < len(scores)]
        return near[_best(scores[near], count)]

    def __call__(self, logits: Logits) -> int:
        if self.temperature == 0 or self.top_k == 1:
            return _likeliest(logits)
        tokens = self._candidates(logits)
        scores = logits.scores.numpy()[0][tokens]
        if not np.isfinite(scores.max()):
            raise NotFiniteError
        shares = np.exp((scores.astype(np.float64) - scores.max()) / max(self.temperature, 1e-9))
        shares /= shares.sum()
        if self.top_p < 1:
            floor = min(shares.max(), (1 - self.top_p) / len(shares))  # no token below it can be kept
            likely = np.flatnonzero(shares >= floor)
            order = likely[np.argsort(-shares[likely], kind="stable")]
            order = order[: np.searchsorted(shares[order].cumsum(), self.top_p) + 1]
            shares, tokens = shares[order], tokens[order]
        bounds = (shares * (shares >= self.min_p * shares.max())).cumsum()
        return int(tokens[np.searchsorted(bounds, self._rng.random() * bounds[-1], side="right")])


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
        self._sample, self._repetition, self._presence, self._frequency = sample, repetition, presence, frequency
        self._seen, self._offsets, self._made = np.zeros(vocabulary, bool), np.zeros(vocabulary, np.float32), set[int]()
        self._seen[list(prompt)] = True
        for token, offset in (bias or {}).items():
            self._offsets[token] = offset

    def __call__(self, logits: Logits) -> int:
        scores, seen = logits.scores.numpy()[0].copy(), np.flatnonzero(self._seen)
        scores[seen] *= np.where(scores[seen] > 0, 1 / self._repetition, self._repetition)
        token = self._sample(Logits(torch.from_numpy(scores + self._offsets)[None]))
        self._offsets[token] -= self._frequency + self._presence * (token not in self._made)
        self._seen[token] = True
        self._made.add(token)
        return token


def make_sampler(options: Mapping[str, Any], prompt: Sequence[int], vocabulary: int) -> Callable[[Logits], int]:
    """`options` have the names that they have in an OpenAI request."""
    sample = Sampler(
        **{key: options[key] for key in ("temperature", "top_k", "top_p", "min_p", "seed") if key in options}
    )
    changes = {name: options.get(f"{name}_penalty", 0) for name in ("presence", "frequency")}
    changes["bias"], repetition = options.get("logit_bias"), options.get("repetition_penalty", 1)
    if repetition == 1 and not any(changes.values()):
        return sample
    return Penalized(sample, prompt, vocabulary, repetition=repetition, **changes)


class Likelihood(NamedTuple):
    """Log probabilities, before any penalty or temperature."""

    chosen: float
    top: list[tuple[int, float]]  # the likeliest tokens first


def likelihood(scores: np.ndarray, token: int, count: int) -> Likelihood:
    peak = scores.max()
    if not np.isfinite(peak):
        raise NotFiniteError
    shift = float(peak + np.log(np.exp(scores - peak).sum(dtype=np.float64)))
    best = sorted(_best(scores, count).tolist(), key=lambda index: -scores[index]) if count else []
    return Likelihood(float(scores[token]) - shift, [(index, float(scores[index]) - shift) for index in best])
