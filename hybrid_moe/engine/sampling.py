"""Chooses the next token. On the host this uses NumPy: torch's thread pool would spin against our workers."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from hybrid_moe.config import whole_number
from hybrid_moe.errors import ConfigError, HybridMoeError, quoted


def _number(key: str, value: Any, high: float) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool) or not 0 <= float(value) <= high:
        raise ConfigError(f"{key}: {quoted(value)} is not allowed. Use a number from 0 to {high}.")
    return float(value)


class Sampler:
    def __init__(self, temperature: Any = 0, top_k: Any = 0, top_p: Any = 1, seed: Any = None) -> None:
        self.temperature, self.top_p = _number("temperature", temperature, 100), _number("top_p", top_p, 1)
        self.top_k = whole_number(0, 1 << 30)("top_k", top_k)
        self._rng = np.random.default_rng(None if seed is None else whole_number(0, 2**64 - 1)("seed", seed))

    def _candidates(self, logits: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Scores, and their tokens. A NaN counts as the highest score."""
        count = 1 if self.temperature == 0 else min(self.top_k or len(logits), len(logits))
        if count == len(logits):
            return logits.cpu().numpy(), np.arange(count)
        if logits.is_cuda:
            scores, tokens = logits.max(0, keepdim=True) if count == 1 else logits.topk(count)
            return scores.cpu().numpy(), tokens.cpu().numpy()
        values = logits.numpy()
        best = values.argmax(keepdims=True) if count == 1 else np.argpartition(values, -count)[-count:]
        return values[best], best

    def __call__(self, logits: Tensor, check: Callable[[], None]) -> int:
        """From logits [1, vocabulary]. `check` runs once they are complete, and may raise."""
        scores, tokens = self._candidates(logits[0])
        check()
        if not np.isfinite(scores.max()):
            raise HybridMoeError("The model's output is not finite. Its weights are probably damaged: download them again.")
        if len(tokens) == 1:
            return int(tokens[0])
        shares = np.exp((scores.astype(np.float64) - scores.max()) / max(self.temperature, 1e-9))
        shares /= shares.sum()
        if self.top_p < 1:
            likely = np.flatnonzero(shares >= min(shares.max(), (1 - self.top_p) / len(shares)))  # the rest cannot be kept
            order = likely[np.argsort(-shares[likely], kind="stable")]
            order = order[: np.searchsorted(shares[order].cumsum(), self.top_p) + 1]
            shares, tokens = shares[order], tokens[order]
        bounds = shares.cumsum()
        return int(tokens[np.searchsorted(bounds, self._rng.random() * bounds[-1], side="right")])
