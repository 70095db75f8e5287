"""Drafts with the checkpoint's own multi-token prediction (MTP) head.

At position i the head takes the model's hidden state of token i and the embedding of token i + 1, and predicts token
i + 2. It attends to its own earlier positions. A prompt's passes fill those in. After a decode step the next token is
not known yet, so the step's hidden states wait in a backlog for the head's next pass.
"""

import collections
import time
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hybrid_moe.backends.batch import SequenceChunk
from hybrid_moe.engine.decoder_runner import DecoderRunner
from hybrid_moe.engine.graphs import MAX_DRAFT_ROWS
from hybrid_moe.engine.request import Request
from hybrid_moe.engine.sampling import likeliest_and_probability
from hybrid_moe.engine.speculation.acceptance import AcceptanceRates, Draft
from hybrid_moe.engine.speculation.costs import EstimatedCosts

_PRIORS = {0: 0.25, 0.3: 0.45, 0.5: 0.65, 0.7: 0.8, 0.9: 0.95}  # by the head's probability for its token
_OVERALL_PRIOR = 0.85  # high, so that a request tries the head
_LEAST_CHANCE = 0.4  # of a whole draft, for the head to add to it


class _Guess(NamedTuple):
    position: int
    token: int
    probability: float  # by the head


@dataclass
class _Sequence:
    start: int  # the position of the backlog's first row
    backlog: np.ndarray  # hidden states [rows, hidden] that the head has not seen
    rates: AcceptanceRates = field(default_factory=lambda: AcceptanceRates(_PRIORS))
    overall: AcceptanceRates = field(default_factory=lambda: AcceptanceRates({0: _OVERALL_PRIOR}))
    guesses: collections.deque[_Guess] = field(default_factory=collections.deque)  # that are not scored yet


def _head_chunk(step: SequenceChunk, next_tokens: list[int], start: int) -> SequenceChunk:
    return SequenceChunk(next_tokens, start, step.pages, scored=1, window_pages=step.window_pages)


class MtpDrafter:
    """Keeps the head's KV cache up with each request, and drafts for several at once."""

    def __init__(self, runner: DecoderRunner, costs: EstimatedCosts) -> None:
        self._runner = runner
        self._costs = costs
        self._most_rows = min(MAX_DRAFT_ROWS, runner.chunk)
        self._sequences = weakref.WeakKeyDictionary[Request, _Sequence]()

    def note_hidden_states(self, request: Request, start: int, rows: np.ndarray) -> None:
        """Those of the request's tokens from position `start` on. They are copied."""
        sequence = self._sequences.get(request)
        if sequence is None:
            sequence = _Sequence(start, rows[:0])
            self._sequences[request] = sequence
        follows_backlog = sequence.start + len(sequence.backlog) == start
        backlog = np.concatenate([sequence.backlog, rows]) if follows_backlog else rows.copy()
        # In a batch too large for drafts, the head falls behind. The gap in its cache only makes later drafts worse.
        sequence.backlog = backlog[-2 * self._most_rows :]
        sequence.start = start + len(rows) - len(sequence.backlog)
        self._score(sequence, request.tokens)

    @staticmethod
    def _score(sequence: _Sequence, tokens: list[int]) -> None:
        """Compare the head's guesses with what came."""
        while sequence.guesses and sequence.guesses[0].position < len(tokens):
            position, token, probability = sequence.guesses.popleft()
            right = tokens[position] == token
            sequence.rates.observe(right, probability)
            sequence.overall.observe(right)
            if not right:
                sequence.guesses.clear()

    def acceptance(self, request: Request) -> float:
        """The chance that the head's next draft is right. 0 if it cannot make one."""
        sequence = self._sequences.get(request)
        return sequence.overall.rate() if sequence and len(sequence.backlog) else 0.0

    def is_behind(self, request: Request) -> bool:
        """Whether the backlog fills a pass."""
        return request in self._sequences and len(self._sequences[request].backlog) >= self._most_rows

    def draft(self, steps: Mapping[Request, SequenceChunk], counts: Mapping[Request, int]) -> dict[Request, Draft]:
        """Clear these requests' backlogs, and draft at least one token and up to `counts` for each.

        `steps` are the chunks of the coming decode step.
        """
        drafts = {request: Draft([], []) for request in counts}
        hidden_states: dict[Request, np.ndarray] = {}  # the head's own, which stand in for the model's
        rows = sum(len(self._sequences[request].backlog) for request in counts)
        for group in [list(counts)] if rows <= self._most_rows else [[request] for request in counts]:
            hidden_states |= self._clear_backlogs({request: steps[request] for request in group}, drafts)
        while True:
            chunks = {
                request: _head_chunk(steps[request], draft.tokens[-1:], steps[request].start + len(draft.tokens) - 1)
                for request, draft in drafts.items()
                if len(draft.tokens) < counts[request] and np.prod(draft.chances) >= _LEAST_CHANCE
            }
            if not chunks:
                return drafts
            hidden_states |= self._extend(chunks, np.stack([hidden_states[request] for request in chunks]), drafts)

    def _clear_backlogs(
        self, steps: Mapping[Request, SequenceChunk], drafts: Mapping[Request, Draft]
    ) -> dict[Request, np.ndarray]:
        chunks = {}
        backlogs = []
        for request, step in steps.items():
            sequence = self._sequences[request]
            if len(sequence.backlog) > self._most_rows:
                ids = request.tokens[sequence.start + 1 :][: self._most_rows]
                older = _head_chunk(step, ids, sequence.start)
                self._runner.run_mtp_head([older], sequence.backlog[: self._most_rows])
                sequence.start += self._most_rows
                sequence.backlog = sequence.backlog[self._most_rows :]
            chunks[request] = _head_chunk(step, request.tokens[sequence.start + 1 :], sequence.start)
            backlogs.append(sequence.backlog)
            sequence.start += len(sequence.backlog)
            sequence.backlog = sequence.backlog[:0]
            sequence.guesses.clear()
        return self._extend(chunks, np.concatenate(backlogs), drafts)

    def _extend(
        self, chunks: Mapping[Request, SequenceChunk], hidden_states: np.ndarray, drafts: Mapping[Request, Draft]
    ) -> dict[Request, np.ndarray]:
        """One pass of the head, which adds a token to each of these requests' drafts. Its hidden states."""
        start = time.perf_counter()
        all_logits = self._runner.run_mtp_head(list(chunks.values()), hidden_states)
        for request, logits in zip(chunks, all_logits, strict=True):
            sequence = self._sequences[request]
            draft = drafts[request]
            token, probability = likeliest_and_probability(logits)
            sequence.guesses.append(_Guess(len(request.tokens) + len(draft.tokens), token, probability))
            draft.tokens.append(token)
            draft.chances.append(sequence.rates.rate(probability) if probability else 0.0)
        self._costs.note_head_pass(len(chunks), time.perf_counter() - start)
        return dict(zip(chunks, self._runner.hidden_states.copy(), strict=True))
