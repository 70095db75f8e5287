"""Chooses the next token. On the host this uses NumPy: torch's thread pool would spin against our workers."""

import numpy as np
from torch import Tensor

from hybrid_moe.errors import HybridMoeError


class Sampler:
    def __init__(self, temperature: float = 0, top_k: int = 0, top_p: float = 1, seed: int | None = None) -> None:
        self.temperature, self.top_k, self.top_p, self._rng = temperature, top_k, top_p, np.random.default_rng(seed)

    def _candidates(self, logits: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Scores, and their tokens. A NaN counts as the highest score."""
        count = 1 if self.temperature == 0 else min(self.top_k or len(logits), len(logits))
        if count == len(logits):
            return logits.cpu().numpy(), np.arange(count)
        if logits.is_cuda:
            scores, tokens = logits.max(0, keepdim=True) if count == 1 else logits.topk(count)
            return scores.cpu().numpy(), tokens.cpu().numpy()
        values = logits.numpy()
        best = values.argmax(0, keepdims=True) if count == 1 else np.argpartition(values, -count)[-count:]
        return values[best], best

    def __call__(self, logits: Tensor) -> int:
        """From logits [1, vocabulary]."""
        scores, tokens = self._candidates(logits[0])
        if not np.isfinite(scores.max()):
            raise HybridMoeError(
                "The model's output is not finite. Its weights are probably damaged: download them again."
            )
        if len(tokens) == 1:
            return int(tokens[0])
        shares = np.exp((scores.astype(np.float64) - scores.max()) / max(self.temperature, 1e-9))
        shares /= shares.sum()
        if self.top_p < 1:
            likely = np.flatnonzero(
                shares >= min(shares.max(), (1 - self.top_p) / len(shares))
            )  # the rest cannot be kept
            order = likely[np.argsort(-shares[likely], kind="stable")]
            order = order[: np.searchsorted(shares[order].cumsum(), self.top_p) + 1]
            shares, tokens = shares[order], tokens[order]
        bounds = shares.cumsum()
        return int(tokens[np.searchsorted(bounds, self._rng.random() * bounds[-1], side="right")])
