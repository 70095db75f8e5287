"""Which experts a cache on the GPU should hold as a conversation goes on. Plain numbers in and out.

Each expert's chance of a pick soon is a weighted sum of its recent rates. The weights are fitted as tokens come, so
where routing does not repeat they fall to zero, and nothing is copied.
"""

import collections
import operator
from typing import NamedTuple

import numpy as np

_HALF_LIVES = np.array([1.5, 10, 100], np.float32)[:, None]  # in tokens
_HORIZON = 32  # tokens ahead that the weights are fitted to
_PAYBACK = 12  # tokens within which a copy must pay for itself
_MEMORY = 0.99  # of the fit, from one token to the next
_TIE_BREAK = 1e-3  # a weight too small to cause a copy


class Advice(NamedTuple):
    wanted: np.ndarray  # experts that are worth a copy, the most useful first
    spare: np.ndarray  # experts that are held, the least useful first


def _lowest(scores: np.ndarray, among: np.ndarray, count: int) -> np.ndarray:
    if count < len(among):
        among = among[np.argpartition(scores[among], count)[:count]]
    return among[np.argsort(scores[among], kind="stable")]


class CachePolicy:
    """Experts of all layers are numbered in one run, are of one size, and compete for the same slots."""

    def __init__(self, experts: int) -> None:
        self._fade, self._rates = 0.5 ** (1 / _HALF_LIVES), np.zeros((len(_HALF_LIVES), experts), np.float32)
        self._past: collections.deque[np.ndarray] = collections.deque()
        self._past_sum = np.zeros_like(self._rates)
        self._square, self._cross = 1e-6 * np.eye(len(_HALF_LIVES)), np.zeros(len(_HALF_LIVES))
        self._weights = np.zeros(len(_HALF_LIVES), np.float32)

    def observe(self, picks: np.ndarray) -> None:
        """The experts that one token of a prompt, or one decode step, picked."""
        if self._past:
            middle = self._past[len(self._past) // 2]
            self._cross = _MEMORY * self._cross + self._past_sum[:, picks].sum(1) / len(self._past)
            self._square = _MEMORY * self._square + np.einsum("ie,je->ij", middle, middle)  # BLAS would start threads
        self._rates *= self._fade
        self._rates[self._rates < 1e-12] = 0  # denormals are slow
        self._rates[:, picks] += 1 - self._fade
        self._past.append(self._rates - self._rates.mean(1, keepdims=True))
        self._past_sum += self._past[-1]
        if len(self._past) > _HORIZON:
            self._past_sum -= self._past.popleft()

    def advise(self, held: np.ndarray, coming: np.ndarray, cost: float, most: int, spare: int = 0) -> Advice:
        """Up to `most` experts to copy in, and as many to give up, with `spare` more.

        held, coming  a bool for each expert: whether it has a slot, and whether it is on its way to one
        cost          the time that a copy takes from other work, in misses
        """
        # Least squares, a weight at a time. The rates are so alike at first that a free fit would make some negative.
        square, cross, weights = self._square.tolist(), self._cross.tolist(), self._weights.tolist()
        for i in list(range(len(weights))) * 8:
            weights[i] = max(0, weights[i] + (cross[i] - sum(map(operator.mul, square[i], weights))) / square[i][i])
        self._weights[:] = weights
        chances = np.einsum("i,ie->e", self._weights + _TIE_BREAK, self._rates)
        old = _lowest(chances, np.flatnonzero(held), most + spare)
        new = _lowest(-chances, np.flatnonzero(~(held | coming)), min(most, len(old)))
        return Advice(new[_PAYBACK * (chances[new] - chances[old[: len(new)]]) > cost], old)
