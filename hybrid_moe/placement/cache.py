"""Which experts a cache on the GPU should hold as a conversation goes on. Plain numbers in and out.

Each expert's chance of a pick soon is a weighted sum of its recent rates. The weights are fitted as tokens come, so
where routing does not repeat they fall to zero, and nothing is copied. The runtime has no such cache yet:
`benchmarks.cache_policies` evaluates this policy on traces.
"""

import collections

import numpy as np

_HALF_LIVES = np.array([1.5, 10, 100], np.float32)[:, None]  # in tokens
_HORIZON = 32  # tokens ahead that the weights are fitted to
_PAYBACK = 12  # tokens within which a copy must pay for itself
_MEMORY = 0.99  # of the fit, from one token to the next


class CachePolicy:
    """Experts of all layers are numbered in one run, are of one size, and compete for the same slots."""

    def __init__(self, held: np.ndarray, copy_cost: float) -> None:
        """`held` is a bool for each expert. `copy_cost` is the time that a copy takes from others, in misses."""
        self.held, self._cost = held.copy(), copy_cost
        self._fade, self._rates = 0.5 ** (1 / _HALF_LIVES), np.zeros((len(_HALF_LIVES), len(held)), np.float32)
        self._past: collections.deque[np.ndarray] = collections.deque(maxlen=_HORIZON)
        self._square, self._cross = 1e-6 * np.eye(len(_HALF_LIVES)), np.zeros(len(_HALF_LIVES))
        self._weights = np.zeros(len(_HALF_LIVES), np.float32)

    def observe(self, picks: np.ndarray) -> None:
        """The experts that one token picked, of a prompt or an answer."""
        if self._past:
            middle = self._past[len(self._past) // 2]
            self._cross = _MEMORY * self._cross + sum(past[:, picks].sum(1) for past in self._past) / len(self._past)
            self._square = _MEMORY * self._square + middle @ middle.T
        self._rates *= self._fade
        self._rates[:, picks] += 1 - self._fade
        self._past.append(self._rates - self._rates.mean(1, keepdims=True))

    def swap(self, most: int, free: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Up to `most` experts to copy in, the most useful first, and those whose slots they take.

        Copies are `free` where the experts cross the link anyway, as for a long prompt.
        """
        # Least squares, a weight at a time. The rates are so alike at first that a free fit would make some negative.
        for i in list(range(len(self._weights))) * 8:
            step = (self._cross[i] - self._square[i] @ self._weights) / self._square[i, i]
            self._weights[i] = max(0, self._weights[i] + step)
        chances = self._weights @ self._rates
        outside, inside = np.flatnonzero(~self.held), np.flatnonzero(self.held)
        most = min(most, len(outside), len(inside))
        new, old = outside[np.argsort(-chances[outside])[:most]], inside[np.argsort(chances[inside])[:most]]
        worth = _PAYBACK * (chances[new] - chances[old]) > (0 if free else self._cost)
        self.held[new[worth]], self.held[old[worth]] = True, False
        return new[worth], old[worth]
