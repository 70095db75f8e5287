"""Prompt lookup: drafts what followed the last few tokens earlier in the sequence. It needs no weights."""

from collections.abc import Sequence

import numpy as np

from hybrid_moe.engine.speculation.acceptance import AcceptanceRates, Draft

# By the number of tokens that match.
_PRIORS: dict[float, float] = {1: 0.1, 2: 0.25, 3: 0.35, 4: 0.45, 6: 0.6, 8: 0.75, 16: 0.88, 32: 0.95}
_LONGEST_MATCH = 32
_TRUSTED_MATCH = 8  # a match this long is followed until it fails, with no search for a longer one
_MOST_SCORED = 16  # new tokens, as many as a step can give. Each may cost a search


class PromptLookup:
    """Follows one sequence, and the earlier place in it that its end repeats."""

    def __init__(self, prompt: Sequence[int], most_tokens: int) -> None:
        self._history = np.empty(most_tokens, np.int32)
        self._history[: len(prompt)] = prompt
        self._length = len(prompt)
        self._rates = AcceptanceRates(_PRIORS)
        self._source = 0  # the position of the token that the match predicts
        self._matched = 0  # tokens before that which equal the sequence's last
        self._copied_to = 0  # where the last trusted match had got to
        self._search()

    def catch_up(self, tokens: Sequence[int]) -> None:
        """`tokens` is the whole sequence."""
        first_scored = len(tokens) - _MOST_SCORED
        if first_scored > self._length:
            self._history[self._length : first_scored] = tokens[self._length : first_scored]
            self._length = first_scored
            self._matched = 0
        for token in tokens[self._length :]:
            right = bool(self._matched and self._history[self._source] == token)
            if self._matched:
                self._rates.observe(right, self._matched)
            self._history[self._length] = token
            self._length += 1
            if right and self._matched >= _TRUSTED_MATCH:
                self._source += 1
                self._matched += 1
                self._copied_to = self._source
            else:
                self._search()

    def _search(self) -> None:
        """The longest match. Of several, the first past what was being copied: an edit goes on where it left off."""
        history = self._history[: self._length]
        ends = np.flatnonzero(history[:-1] == history[-1])
        self._matched = 0
        while len(ends) and self._matched < _LONGEST_MATCH:
            longest = ends
            self._matched += 1
            ends = ends[ends >= self._matched]
            ends = ends[history[ends - self._matched] == history[-1 - self._matched]]
        if self._matched:
            onward = np.searchsorted(longest, self._copied_to - 1) if self._copied_to else len(longest)
            self._source = int(longest[min(onward, len(longest) - 1)]) + 1

    def draft(self, count: int) -> Draft:
        if not self._matched:
            return Draft([], [])
        tokens = self._history[self._source : min(self._source + count, self._length)].tolist()
        period = len(tokens)
        while len(tokens) < count:  # the match has run into its own draft, so the text repeats
            tokens.append(tokens[-period])
        return Draft(tokens, [self._rates.rate(self._matched + index) for index in range(count)])
