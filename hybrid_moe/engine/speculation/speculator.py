"""Chooses the drafts of each decode step: as many as give the most tokens for the time, which may be none.

A step runs each sequence's next token and its drafts together. The request then samples from the first row's logits as
it always does. If that gives the first draft, the second row is the one that the next step would have computed, so it
samples from that too, and so on. Drafts therefore change no distribution, no seed's tokens, and no grammar's state.
"""

import itertools
import operator
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from hybrid_moe.backends.batch import SequenceChunk
from hybrid_moe.engine.decoder_runner import DecoderRunner
from hybrid_moe.engine.graphs import MAX_DRAFT_ROWS, MAX_PADDED_SEQUENCES
from hybrid_moe.engine.request import Request
from hybrid_moe.engine.runner import Runner
from hybrid_moe.engine.speculation.acceptance import Draft
from hybrid_moe.engine.speculation.costs import step_costs
from hybrid_moe.engine.speculation.lookup import PromptLookup
from hybrid_moe.engine.speculation.mtp import MtpDrafter

_STEP_ROWS = (2, 3, 4, 6, 8, 12, MAX_DRAFT_ROWS)  # few sizes, so that each is recorded and timed soon
_LEAST_GAIN = 1.05  # estimates are noisy, and a plain step never loses
_LEAST_CHANCE = 0.15  # of a draft that is worth weighing
_SURE_LOOKUP = 0.75  # a chance at which the MTP head is not asked
_MOST_HEAD_DRAFTS = 5
_FURTHER_DRAFT = 0.93  # how the head's acceptance falls with each draft that builds on its own


class _Candidate(NamedTuple):
    chance: float  # that this token and all drafts before it are right
    request: Request


class Speculator:
    """Drafts for the scheduler. `mode` is the setting `speculation`, but for off."""

    def __init__(self, runner: Runner, mode: str = "auto", draft_tokens: int = MAX_DRAFT_ROWS - 1) -> None:
        self.costs = step_costs(runner)
        self._runner = runner
        self._draft_tokens = draft_tokens
        self._most_rows = min(MAX_DRAFT_ROWS, runner.chunk)
        self._uses_lookup = mode != "mtp"
        self._lookups = weakref.WeakKeyDictionary[Request, PromptLookup]()
        self._head: MtpDrafter | None = None
        if mode != "lookup" and isinstance(runner, DecoderRunner) and runner.decoder.mtp:
            self._head = MtpDrafter(runner, self.costs)

    def propose(
        self, steps: Mapping[Request, SequenceChunk], room: Callable[[Request, int], int]
    ) -> dict[Request, list[int]]:
        """Drafts to follow the one token of each chunk. `room` says how many of so many the cache could take."""
        sequences = len(steps)
        if sequences > min(MAX_PADDED_SEQUENCES, self._most_rows - 1):  # a large batch gains nothing
            return {}
        if self.costs.wants_plain_step(sequences):
            return {}
        start = time.perf_counter()
        drafts = self._worth_checking(self._draft(steps, room))
        if not drafts:
            self.costs.note_wasted(time.perf_counter() - start)
        return drafts

    def _draft(
        self, steps: Mapping[Request, SequenceChunk], room: Callable[[Request, int], int]
    ) -> dict[Request, Draft]:
        most = min(self._draft_tokens, self._most_rows - len(steps))
        limits = {request: min(most, request.limit - request.made - 1) for request in steps}
        drafts = {request: self._look_up(request, limit) for request, limit in limits.items()}
        if self._head:
            limits = {request: room(request, limit) for request, limit in limits.items()}
            for request, draft in self._ask_head(self._head, steps, limits, drafts).items():
                if draft.chances[0] > max(drafts[request].chances[:1], default=0):
                    drafts[request] = Draft(draft.tokens[: limits[request]], draft.chances[: limits[request]])
        return drafts

    def note_pass(self, chunks: Mapping[Request, SequenceChunk], kept: Sequence[int]) -> None:
        """A pass has ended, and so many tokens of each chunk were kept."""
        if not self._head:
            return
        assert isinstance(self._runner, DecoderRunner)
        first_row = 0
        for (request, chunk), count in zip(chunks.items(), kept, strict=True):
            unscored = len(chunk.ids) - chunk.scored
            rows = self._runner.hidden_states[first_row : first_row + count - unscored]
            self._head.note_hidden_states(request, chunk.start + unscored, rows)
            first_row += chunk.scored

    def _look_up(self, request: Request, count: int) -> Draft:
        if not (self._uses_lookup and count):
            return Draft([], [])
        if request not in self._lookups:
            most_tokens = min(len(request.tokens) + request.limit, self._runner.context + 1)
            self._lookups[request] = PromptLookup(request.tokens, most_tokens)
        lookup = self._lookups[request]
        lookup.catch_up(request.tokens)
        return lookup.draft(count)

    def _ask_head(
        self,
        head: MtpDrafter,
        steps: Mapping[Request, SequenceChunk],
        limits: Mapping[Request, int],
        looked_up: Mapping[Request, Draft],
    ) -> dict[Request, Draft]:
        unsure = [
            request
            for request, draft in looked_up.items()
            if limits[request] and head.acceptance(request) and max(draft.chances[:1], default=0) < _SURE_LOOKUP
        ]
        depth = self._head_depth([head.acceptance(request) for request in unsure], len(steps))
        # A full backlog is cleared even when drafts do not pay. Its one draft shows whether they would by now.
        counts = {request: 1 for request in steps if head.is_behind(request)}
        if depth:
            counts |= {request: min(depth, limits[request]) for request in unsure}
        return head.draft(steps, counts) if counts else {}

    def _head_depth(self, acceptances: list[float], sequences: int) -> int:
        """How many passes of the head are likely to pay, for requests whose drafts hold at these rates."""
        best_depth = 0
        best_gain = _LEAST_GAIN
        chances = [1.0] * len(acceptances)
        tokens = float(sequences)
        for depth in range(1, 1 + min(_MOST_HEAD_DRAFTS, self._draft_tokens)):
            rows = sequences + depth * len(acceptances)
            if not acceptances or rows > self._most_rows:
                break
            fading = _FURTHER_DRAFT if depth > 1 else 1
            chances = [chance * rate * fading for chance, rate in zip(chances, acceptances, strict=True)]
            tokens += sum(chances)
            gain = tokens / sequences / (self.costs.step(sequences, rows) + depth * self.costs.head_pass(sequences))
            if gain > best_gain:
                best_depth = depth
                best_gain = gain
        return best_depth

    def _worth_checking(self, drafts: Mapping[Request, Draft]) -> dict[Request, list[int]]:
        """The likeliest tokens of all drafts, up to the count that gives the most tokens for the step's time."""
        sequences = len(drafts)
        candidates = [
            _Candidate(chance, request)
            for request, draft in drafts.items()
            for chance in itertools.accumulate(draft.chances, operator.mul)
            if chance >= _LEAST_CHANCE
        ]
        if not candidates:
            return {}
        candidates.sort(key=lambda candidate: -candidate.chance)
        del candidates[self._most_rows - sequences :]
        best_count = 0
        best_gain = _LEAST_GAIN
        tokens = float(sequences)
        for count, candidate in enumerate(candidates, 1):
            tokens += candidate.chance
            rows = sequences + count
            could_gain = tokens / sequences > best_gain
            if could_gain and (rows in _STEP_ROWS or count == len(candidates)):
                gain = tokens / sequences / self.costs.step(sequences, rows)
                if gain > best_gain:
                    best_count = count
                    best_gain = gain
        chosen = [candidate.request for candidate in candidates[:best_count]]
        return {request: drafts[request].tokens[: chosen.count(request)] for request in dict.fromkeys(chosen)}
