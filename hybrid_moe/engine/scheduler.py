"""Continuous batching. Each pass takes a token of every running request, and as much of the next prompts as fits."""

import collections
import functools
import itertools
import logging
import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from cpu_kernels.attention import PAGE
from cpu_kernels.layout import ceil_div
from hybrid_moe.backends.batch import PREVIOUS_IDS, SequenceChunk
from hybrid_moe.engine.pacing import PrefillPacer
from hybrid_moe.engine.pictures import moves_rope, rope_rows, unsplittable_at
from hybrid_moe.engine.request import Ending, Request
from hybrid_moe.engine.runner import Runner
from hybrid_moe.engine.sampling import Logits, NotFiniteError
from hybrid_moe.engine.speculation.speculator import Speculator
from hybrid_moe.errors import HybridMoeError, one_line
from hybrid_moe.kv_cache.allocator import BlockTable, common_length

log = logging.getLogger(__name__)

_MAX_SCORED_VALUES = 64 << 20  # logits of one pass

_Pass = dict[Request, SequenceChunk]


class EngineStoppedError(HybridMoeError):
    """The engine cannot go on: the model must be loaded again."""


def _overflowed(logits: Logits) -> bool:
    """A key or value that is not finite spoils the hidden state, and so all of a row's logits. One of them tells."""
    first_column = logits.scores[:, 0].cpu().numpy() if logits.scores.is_cuda else logits.scores.numpy()[:, 0]
    return not np.isfinite(first_column).all()


class Scheduler:
    """Takes over the runner's KV cache, which starts empty. For one thread at a time."""

    def __init__(self, runner: Runner, speculator: Speculator | None = None) -> None:
        self.runner = runner
        self.speculator = speculator
        self.pages = runner.new_allocator()
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: dict[Request, BlockTable] = {}  # oldest first
        self.preemptions = 0
        self._pacer = PrefillPacer(runner)
        self._outbox: collections.deque[Callable[[], object]] = collections.deque()  # calls of requests' hooks
        self._in_flight: _Pass = {}  # launched, and not yet checked
        self._consistent = True  # false while pages change hands
        self._stopped_by: str | None = None

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running or self._outbox)

    def step(self) -> None:
        """One pass. A pass that fails ends its own requests; `EngineStoppedError` means that no other can follow."""
        if self._stopped_by:
            raise EngineStoppedError(self._stopped_by)
        self._consistent = False
        chunks = self._plan()
        self._consistent = True
        decoding = self._only_decodes(chunks)
        if not (decoding and self.runner.device.type == "cuda"):
            self._flush()
        if not chunks:
            return

        self._in_flight = chunks
        start = time.perf_counter()
        try:
            if decoding and self.speculator:
                chunks = chunks | self._chunks_with_drafts(self.speculator, chunks)
            logits = self._launch_step(chunks) if decoding else self._prefill(chunks)
        except Exception as error:
            return self._fail_pass(error)
        self._flush()  # hands out the last step's tokens while the GPU works
        self._wait()

        self._consistent = False
        kept = [self._advance(request, chunks[request], rows) for request, rows in zip(chunks, logits, strict=True)]
        self._in_flight = {}
        self._consistent = True
        self._learn_from_pass(chunks, kept, decoding, time.perf_counter() - start)

    def complete(self, requests: Iterable[Request]) -> None:
        """Run until all have ended. After an exception, such as Ctrl-C, none is left."""
        try:
            self.waiting.extend(requests)
            while self.busy:
                self.step()
        finally:
            self._abandon_all()

    def run_until(self, is_done: Callable[[], bool]) -> None:
        """Requests that have not ended by then stay for a later call. After an exception, none is left."""
        try:
            while self.busy and not is_done():
                self.step()
        except BaseException:
            self._abandon_all()
            raise

    # Planning a pass

    def _left(self, request: Request) -> int:
        """Tokens that are not in the cache yet."""
        return len(request.tokens) - self.running[request].length

    def _only_decodes(self, chunks: _Pass) -> bool:
        return bool(chunks) and all(self._left(request) == 1 and not request.on_scores for request in chunks)

    def _plan(self) -> _Pass:
        self._drop_cancelled()
        self._make_room()
        decoding = [request for request in self.running if self._left(request) == 1]
        begun = collections.deque(request for request in self.running if self._left(request) > 1)
        room = min(self._pacer.tokens, self.runner.chunk - len(decoding)) if decoding else self.runner.chunk
        prompts: _Pass = {}
        while room > 0 and not (prompts and self._has_pictures()):
            request = begun.popleft() if begun else self._admit()
            if request is None:
                break
            if request.on_scores:
                room = min(room, max(1, _MAX_SCORED_VALUES // self.runner.spec.vocabulary))
            size = self._chunk_size(request, room)
            if size:
                prompts[request] = self._chunk(request, size)
            if size < self._left(request):
                break
            room -= size
        if self._has_pictures():
            decoding = self._beside_pictures(decoding, prompts)
        return {request: self._chunk(request, 1) for request in decoding} | prompts

    def _has_pictures(self) -> bool:
        """Then a pass has one prompt at most: see `engine.pictures`."""
        return any(request.pictures for request in (*self.running, *itertools.islice(self.waiting, 1)))

    def _beside_pictures(self, decoding: list[Request], prompts: _Pass) -> list[Request]:
        """Those that fit in this pass, and with M-RoPE share no row of its tables. The others wait for a later one."""
        decoding = decoding[: self.runner.chunk - sum(len(chunk.ids) for chunk in prompts.values())]
        if not any(moves_rope(request.pictures) for request in self.running):
            return decoding
        block = self.runner.spec.rope_block
        taken = [rope_rows(chunk.start, len(chunk.ids), block) for chunk in prompts.values()]
        free = []
        for request in decoding:
            rows = rope_rows(self.running[request].length, 1, block)
            if all(rows.stop <= others.start or others.stop <= rows.start for others in taken):
                free.append(request)
                taken.append(rows)
        return free

    def _drop_cancelled(self) -> None:
        for request in [request for request in self.running if request.cancelled]:
            self.pages.release(self.running.pop(request))
        if self.waiting:
            self.waiting = collections.deque(request for request in self.waiting if not request.cancelled)

    def _make_room(self) -> None:
        """A page for each next token, by preemption of the youngest requests, which later reuse what is left."""
        for request, table in list(self.running.items()):
            while request in self.running and not self._grow(request, table):
                youngest, its_table = self.running.popitem()
                self.pages.release(its_table)
                self.waiting.appendleft(youngest)
                self.preemptions += 1

    def _grow(self, request: Request, table: BlockTable) -> bool:
        """Whether it has the pages for its least chunk: the next token, or the rest of a picture."""
        if not self.pages.grow(table, len(request.tokens)):
            return False
        picture = unsplittable_at(request.pictures, table.length + 1)
        return picture is None or table.length + self.pages.chunk_room(table, picture.end - table.length) == picture.end

    def _admit(self) -> Request | None:
        if not self.waiting or len(self.running) == self.runner.max_batch:
            return None
        request = self.waiting[0]
        reusable = 0 if request.on_scores else len(request.tokens) - 1
        prefilling = (other for other in self.running if self._left(other) > 1)
        if reusable and any(other.tokens[:PAGE] == request.tokens[:PAGE] for other in prefilling):
            return None  # it will find that prompt in the cache
        spare_pages = 1 if self.running else 0
        table = self.pages.claim(request.cache_keys(), reusable, spare_pages, request.adapter, request.turn_ends)
        if table is None:
            return None
        self.running[self.waiting.popleft()] = table
        request.computed = table.length
        if request.reused is None:
            request.reused = table.length
            self._report_progress(request)
        return request

    def _chunk_size(self, request: Request, most: int) -> int:
        """For a picture that cannot be split it may be over `most`, or zero if the picture has to wait for pages."""
        table = self.running[request]
        left = self._left(request)
        size = ceil_div(left, ceil_div(left, most))  # even, since a short last chunk would cost a whole pass
        size = self.pages.chunk_room(table, size)
        while picture := unsplittable_at(request.pictures, table.length + size):
            if picture.start <= table.length:
                return picture.end - table.length if self._grow(request, table) else 0
            size = self.pages.chunk_room(table, picture.start - table.length)
        return size

    def _chunk(self, request: Request, size: int) -> SequenceChunk:
        table = self.running[request]
        left = self._left(request)
        return SequenceChunk(
            ids=request.tokens[table.length : table.length + size],
            start=table.length,
            pages=table.pages,
            scored=size if request.on_scores else 1,  # in the middle of a prompt too, to notice an overflow
            state=self.pages.launch(table, size),
            adapter=request.adapter,
            temperature=request.temperature or 1.0,
            next_id=request.tokens[table.length + size] if size < left else 0,
            window_pages=table.window_pages,
            window_moves=table.window_moves,
            pictures=request.pictures,
            previous_ids=request.tokens[max(0, table.length - PREVIOUS_IDS) : table.length],
        )

    def _chunks_with_drafts(self, speculator: Speculator, steps: _Pass) -> _Pass:
        """In place of those of a decode step's chunks that get any drafts."""

        def room(request: Request, drafts: int) -> int:
            if len(steps) > 1 and any(moves_rope(other.pictures) for other in steps):
                return 0
            self._consistent = False
            count = self.pages.draft_room(self.running[request], drafts)
            self._consistent = True
            return count

        chunks = {}
        for request, drafts in speculator.propose(steps, room).items():
            count = room(request, len(drafts))  # an earlier request may have taken the last slots
            self._consistent = False
            state = self.pages.launch_drafts(self.running[request], count)
            self._consistent = True
            step = steps[request]
            chunks[request] = step._replace(ids=[*step.ids, *drafts[:count]], scored=1 + count, state=state)
        return chunks

    # Running it

    def _launch_step(self, chunks: _Pass) -> list[Sequence[Logits]]:
        rows = iter(self.runner.step(list(chunks.values())))
        return [[next(rows) for _ in chunk.ids] for chunk in chunks.values()]

    def _prefill(self, chunks: _Pass) -> list[Sequence[Logits]]:
        all_scores = self.runner.run(list(chunks.values()))
        return [
            [Logits(scores if request.on_scores else scores.cpu())]
            for request, scores in zip(chunks, all_scores, strict=True)
        ]

    def _stop(self, error: Exception) -> EngineStoppedError:
        self._stopped_by = str(error)
        if not isinstance(error, HybridMoeError):
            self._stopped_by = f"The model failed: {one_line(error)}. Load it again."
        return EngineStoppedError(self._stopped_by)

    def _wait(self) -> None:
        try:
            self.runner.wait()
        except Exception as error:  # a fault on the GPU, or a missed hand-off
            raise self._stop(error) from error

    def _fail_pass(self, error: Exception) -> None:
        if not self.runner.backend.replayable:  # the other ranks are somewhere in this pass
            raise self._stop(error) from error
        self._wait()
        if not isinstance(error, HybridMoeError):
            log.error("A pass failed", exc_info=error)
        self._consistent = False
        for request in self._in_flight:
            self.running[request].tainted = True
            self._end(request, error)
        self._in_flight = {}
        self._consistent = True

    # Handling its results

    def _advance(self, request: Request, chunk: SequenceChunk, logits: Sequence[Logits]) -> int:
        """How many of the chunk's tokens are kept: all but the drafts from the first wrong one on."""
        table = self.running[request]
        table.tainted |= any(map(_overflowed, logits))
        in_prompt = not request.made
        known_tokens = len(request.tokens)
        ending: Ending | None
        try:
            ending = self._consume(request, chunk, logits)
        except Exception as error:
            table.tainted |= isinstance(error, NotFiniteError)
            ending = error
        new_tokens = request.tokens[known_tokens:]
        drafts = chunk.ids[known_tokens - chunk.start :]
        accepted = common_length(list(drafts), new_tokens)
        request.drafted += len(drafts)
        request.accepted += accepted
        self.runner.count_drafts(len(drafts), accepted)
        kept = len(chunk.ids) - len(drafts) + accepted
        self.pages.commit(table, request.cache_keys(), kept)
        request.computed = table.length
        if in_prompt:
            self._report_progress(request)
        self._outbox.extend(functools.partial(request.on_token, token) for token in new_tokens)
        if ending is not None:
            self._end(request, ending)
        return kept

    def _consume(self, request: Request, chunk: SequenceChunk, logits: Sequence[Logits]) -> Ending | None:
        """Pass a chunk's logits to the request, and add its new tokens. How the request ends, if it does."""
        reaches_end = chunk.start + len(chunk.ids) >= len(request.tokens)
        if request.on_scores:
            request.on_scores(chunk.start, logits[0].scores)
            if not reaches_end:
                return None
            request.on_scores = None
            logits = [Logits(logits[0].scores[-1:].cpu())]
        if reaches_end and not request.limit:
            return "length"
        if self.running[request].tainted:
            raise NotFiniteError
        if not reaches_end:
            return None
        drafts = chunk.ids[len(request.tokens) - chunk.start :]
        for row, draft in zip(logits, [*drafts, None], strict=True):
            token = request.sample(row)
            if token in request.stops:
                return "stop"
            request.tokens.append(token)
            request.made += 1
            if request.made == request.limit:
                return "length"
            if token != draft:  # later rows are of a text that was not written
                break
        return None

    def _learn_from_pass(self, chunks: _Pass, kept: Sequence[int], decoding: bool, seconds: float) -> None:
        rows = sum(len(chunk.ids) for chunk in chunks.values())
        if decoding:
            self._pacer.note_step(seconds)
        else:
            self._pacer.note_prefill(rows, seconds)
        if not self.speculator:
            return
        self.speculator.note_pass(chunks, kept)
        if decoding:
            self.speculator.costs.note_step(len(chunks), rows, seconds)
        else:
            self.speculator.costs.note_prompt()

    def _report_progress(self, request: Request) -> None:
        prompt_tokens = len(request.tokens) - request.made
        self._outbox.append(functools.partial(request.on_progress, min(request.computed, prompt_tokens), prompt_tokens))

    def _end(self, request: Request, ending: Ending) -> None:
        self.pages.release(self.running.pop(request))
        self._outbox.append(functools.partial(request.on_end, ending))

    def _flush(self) -> None:
        while self._outbox:
            self._outbox.popleft()()

    def _abandon_all(self) -> None:
        """Wherever an exception has left the scheduler, empty it, and keep of the cache what can be trusted."""
        was_consistent = self._consistent
        self._consistent = False
        tables = list(self.running.values())
        for request, table in self.running.items():
            table.tainted |= request in self._in_flight
        self._in_flight = {}
        self.waiting.clear()
        self.running.clear()
        self._outbox.clear()
        if self._stopped_by:
            return
        self._wait()
        if was_consistent:
            for table in tables:
                self.pages.release(table)
        else:
            self.runner.wipe([page for table in tables if table.tainted for page in table.pages])
            self.pages = self.runner.new_allocator()
        self._consistent = True
