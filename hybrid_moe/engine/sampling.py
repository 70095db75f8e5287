"""Chooses the next token. This uses NumPy, since torch's thread pool would spin against our workers."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hybrid_moe.errors import HybridMoeError

_BLOCK = 256


class Logits(NamedTuple):
    """One token's, in RAM."""

    scores: Tensor  # float32 [1, vocabulary]
    peaks: Tensor | None = None  # see `block_peaks`. With them, sampling reads only a few blocks


def block_peaks(scores: Tensor) -> Tensor:
    """The highest score of each block, or NaN if it has one."""
    return torch.nn.functional.pad(scores[0], (0, -scores.shape[1] % _BLOCK), value=-torch.inf).view(-1, _BLOCK).amax(1)


def _best(scores: np.ndarray, count: int) -> np.ndarray:
    """Indices in rising order. A NaN counts as the highest score."""
    if count >= len(scores):
        return np.arange(len(scores))
    return scores.argmax(0, keepdims=True) if count == 1 else np.sort(np.argpartition(scores, -count)[-count:])


class Sampler:
    def __init__(self, temperature: float = 0, top_k: int = 0, top_p: float = 1, seed: int | None = None) -> None:
        self.temperature, self.top_k, self.top_p, self._rng = temperature, top_k, top_p, np.random.default_rng(seed)

    def _candidates(self, logits: Logits) -> np.ndarray:
        scores = logits.scores.numpy()[0]
        count = 1 if self.temperature == 0 else self.top_k or len(scores)
        if logits.peaks is None or count >= len(logits.peaks):
            return _best(scores, count)
        near = (_best(logits.peaks.numpy(), count)[:, None] * _BLOCK + np.arange(_BLOCK)).ravel()
        near = near[near < len(scores)]
        return near[_best(scores[near], count)]

    def __call__(self, logits: Logits) -> int:
        tokens = self._candidates(logits)
        scores = logits.scores.numpy()[0][tokens]
        if not np.isfinite(scores.max()):
            raise HybridMoeError(
                "The model's output is not finite. Its weights are probably damaged: download them again."
            )
        if len(tokens) == 1:
            return int(tokens[0])
        shares = np.exp((scores.astype(np.float64) - scores.max()) / max(self.temperature, 1e-9))
        shares /= shares.sum()
        if self.top_p < 1:
            floor = min(shares.max(), (1 - self.top_p) / len(shares))  # no token below it can be kept
            likely = np.flatnonzero(shares >= floor)
            order = likely[np.argsort(-shares[likely], kind="stable")]
            order = order[: np.searchsorted(shares[order].cumsum(), self.top_p) + 1]
            shares, tokens = shares[order], tokens[order]
        bounds = shares.cumsum()
        return int(tokens[np.searchsorted(bounds, self._rng.random() * bounds[-1], side="right")])
