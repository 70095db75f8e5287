"""Chooses the next token. This uses NumPy, since torch's thread pool would spin against our workers."""

import numpy as np
from torch import Tensor

from hybrid_moe.errors import HybridMoeError


class Sampler:
    def __init__(self, temperature: float = 0, top_k: int = 0, top_p: float = 1, seed: int | None = None) -> None:
        self.temperature, self.top_k, self.top_p, self._rng = temperature, top_k, top_p, np.random.default_rng(seed)

    def _candidates(self, scores: np.ndarray) -> np.ndarray:
        """The `top_k` likeliest tokens, by rising id."""
        count = min(self.top_k or len(scores), len(scores))
        if count == len(scores):
            return np.arange(count)
        # Each column's best is a different token, so the best of those bound the scores worth sorting.
        columns = min(max(1024, count), len(scores))
        best = scores[: len(scores) // columns * columns].reshape(-1, columns).max(0)
        near = np.flatnonzero(scores >= np.partition(best, -count)[-count])
        return np.sort(near[np.argpartition(scores[near], -count)[-count:]])

    def __call__(self, logits: Tensor) -> int:
        """From logits [1, vocabulary] in RAM."""
        scores = logits.numpy()[0]
        likeliest = int(scores.argmax())  # or the first NaN
        if not np.isfinite(scores[likeliest]):
            raise HybridMoeError(
                "The model's output is not finite. Its weights are probably damaged: download them again."
            )
        if self.temperature == 0:
            return likeliest
        tokens = self._candidates(scores)
        scores = scores[tokens]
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
