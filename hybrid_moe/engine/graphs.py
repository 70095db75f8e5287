"""Short passes that replay without Python: a CUDA graph, or one job of the worker pool, for each shape.

Decode steps have a graph for each batch size. Short prompts and steps that check drafts are padded to a few sizes.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpu_kernels.layout import ceil_div
from hybrid_moe.backends.batch import Batch, Run, SequenceChunk
from hybrid_moe.backends.capture import capturing
from hybrid_moe.config import MAX_BATCH
from hybrid_moe.engine import forward
from hybrid_moe.engine.layout import PassLayout, lay_out, window_pages
from hybrid_moe.engine.sampling import Logits, block_count, summarize_blocks
from hybrid_moe.models.decoder import Decoder
from hybrid_moe.placement.budget import Plan

PADDED_ROWS = (2, 3, 4, 8, 16, 32, 64, 128, 256, 512)
MAX_PADDED_SEQUENCES = 4  # each count has graphs of its own
MAX_DRAFT_ROWS = 16  # of a step that checks drafts
_KEPT_JOBS = 10  # a recorded job holds the activations of every layer


class PassOutputs(NamedTuple):
    """For each scored row. They are valid after the backend's `wait`, until the next pass."""

    logits: list[Logits]
    hidden_states: np.ndarray  # float32 [rows, hidden]. Only a model with an MTP head has them


_Pass = Callable[[], PassOutputs]


class _Shape(NamedTuple):
    """All that is fixed in a recorded pass."""

    kind: forward.PassKind
    rows: int
    sequences: int
    spans: int
    scores_all: bool  # or only the last token of each sequence


class _Inputs(NamedTuple):
    """Views of one buffer, so that one copy sends a pass's whole input. See `Batch`."""

    positions: Tensor
    sequences: Tensor
    snapshots: Tensor
    padding: Tensor
    scored_rows: Tensor
    spans: Tensor
    runs: Tensor
    temperatures: Tensor  # float32, by scored row
    vectors: Tensor  # float32: the `_Vectors` of a pass, one after another. Only the part in use is sent


class _Vectors(NamedTuple):
    """float32 [rows, any]. One that the pass lacks has no columns."""

    embeddings: Tensor
    second_input: Tensor  # see `forward.hidden_states`
    token_inputs: Tensor  # see `Batch`


def _vector_widths(decoder: Decoder, kind: forward.PassKind) -> tuple[int, int, int]:
    spec = decoder.spec
    if kind == "mtp":
        return spec.hidden, spec.hidden_width, 0
    return spec.hidden, spec.hidden if forward.needs_second_input(decoder, kind) else 0, decoder.token_input_width


def _vectors(buffer: Tensor, decoder: Decoder, kind: forward.PassKind, rows: int) -> _Vectors:
    widths = _vector_widths(decoder, kind)
    parts = buffer[: rows * sum(widths)].split([rows * width for width in widths])
    return _Vectors._make(part.view(rows, width) for part, width in zip(parts, widths, strict=True))


def _header_shapes(rows: int) -> list[tuple[int, ...]]:
    """Of the fields of `_Inputs` before the vectors."""
    by_token = [(rows,)] * 4
    return [*by_token, (MAX_BATCH,), (rows, 2), (MAX_BATCH, len(Run._fields)), (MAX_BATCH,)]


def _views(buffer: Tensor, rows: int) -> _Inputs:
    shapes = _header_shapes(rows)
    sizes = [math.prod(shape) for shape in shapes]
    *integers, temperatures, vectors = buffer.split([*sizes, len(buffer) - sum(sizes)])
    views = [part.view(torch.int32).view(shape) for part, shape in zip(integers, shapes, strict=False)]
    return _Inputs._make([*views, temperatures, vectors])


class _PageTable:
    """The block tables of a pass on the device, and a last row for padding."""

    def __init__(self, sequences: int, width: int, padding_page: int, device: torch.device) -> None:
        self.tensor = torch.zeros(sequences + 1, width, dtype=torch.int32, device=device)
        self.tensor[sequences] = padding_page
        self._sent: list[list[int]] = [[] for _ in range(sequences)]

    def send(self, row: int, pages: list[int]) -> None:
        if pages != self._sent[row]:
            self._sent[row] = []  # in case Ctrl-C comes in between
            self.tensor[row, : len(pages)].copy_(torch.from_numpy(np.array(pages, np.int32)))
            self._sent[row] = pages.copy()


class PassGraphs:
    """Owns the fixed buffers that recorded passes read and write."""

    def __init__(self, decoder: Decoder, plan: Plan, max_batch: int, cuda_graphs: bool) -> None:
        self._decoder = decoder
        self._pool = decoder.backend.pool
        self._cuda_graphs = cuda_graphs
        graph_tokens = min(plan.chunk, decoder.backend.graph_tokens) if cuda_graphs else 0
        if not decoder.backend.replayable:  # ranks must pad alike, whatever experts each holds
            graph_tokens = min(graph_tokens, MAX_BATCH)
        self.padded_rows = [rows for rows in PADDED_ROWS if rows <= graph_tokens]
        self._max_rows = max([MAX_BATCH, *self.padded_rows])
        self._header_words = sum(map(math.prod, _header_shapes(self._max_rows)))
        device = decoder.backend.device

        def host_buffer(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.float32, device="cpu", pin_memory=device.type == "cuda")

        row_width = sum(_vector_widths(decoder, "prompt"))
        if decoder.mtp:
            row_width = max(row_width, sum(_vector_widths(decoder, "mtp")))
        self._host = host_buffer(self._header_words + self._max_rows * row_width)
        self._device = self._host if self._pool.caller_works else self._host.to(device, copy=True)
        host_inputs = _views(self._host, self._max_rows)
        self._host_arrays = {name: view.numpy() for name, view in host_inputs._asdict().items()}

        self._padding_sequence = max_batch
        self._page_table = _PageTable(max_batch, plan.pages_a_sequence, plan.padding_page, device)
        self._window_pages = plan.window_pool
        self._window_table = _PageTable(max_batch, plan.pages_a_sequence, plan.window_pool.stop, device)

        output_rows = 0 if self._pool.caller_works else max(max_batch, MAX_DRAFT_ROWS)
        self._scores = host_buffer(output_rows, decoder.spec.vocabulary)
        self._summaries = host_buffer(output_rows, 2, block_count(decoder.spec.vocabulary))
        self._hidden_states = host_buffer(output_rows, decoder.spec.hidden_width)

        self._ready: dict[_Shape, _Pass] = {}  # least recently used first
        self._graphs: list[tuple[torch.cuda.CUDAGraph, _Pass]] = []  # a graph holds addresses, and the pass tensors
        self._compiled: set[_Shape] = set()  # they have run, so a capture will meet no compiler

    def pads(self, chunks: Sequence[SequenceChunk]) -> bool:
        """Whether these chunks fit one of the padded sizes."""
        tokens = sum(len(chunk.ids) for chunk in chunks)
        return len(chunks) <= MAX_PADDED_SEQUENCES and len(chunks) < tokens <= max(self.padded_rows, default=0)

    def rows(self, chunks: Sequence[SequenceChunk]) -> int:
        """With the padding."""
        tokens = sum(len(chunk.ids) for chunk in chunks)
        return next(rows for rows in self.padded_rows if rows >= tokens) if self.pads(chunks) else tokens

    def start(
        self, kind: forward.PassKind, chunks: Sequence[SequenceChunk], hidden_states: np.ndarray | None = None
    ) -> PassOutputs:
        """Start a pass that scores all tokens, or each sequence's last. `hidden_states` are for the MTP head."""
        self._pool.wake()
        layout = lay_out(chunks, self._decoder.span_tokens)
        rows = self.rows(chunks)
        if self.pads(chunks):
            self._pad_spans(layout, rows)
        temperatures = [chunk.temperature for chunk in chunks for _ in range(chunk.scored)]
        self._fill_inputs(layout, rows, temperatures)
        self._fill_vectors(kind, chunks, layout, rows, hidden_states)
        self._send_pages(chunks)

        # A recorded job has no stage that gathers rows.
        scores_all = self._pool.caller_works or len(layout.scored_rows) == len(layout.ids)
        outputs = self._replay(_Shape(kind, rows, len(chunks), len(layout.spans), scores_all))
        if not self._pool.caller_works:
            pairs = zip(outputs.logits, temperatures, strict=False)
            logits = [logits.at_temperature(temperature) for logits, temperature in pairs]
            return PassOutputs(logits, outputs.hidden_states[: len(logits)])
        if len(layout.scored_rows) == rows:
            return outputs
        logits = [outputs.logits[row] for row in layout.scored_rows]
        return PassOutputs(logits, outputs.hidden_states[layout.scored_rows])

    def _replay(self, shape: _Shape) -> PassOutputs:
        if shape in self._ready:
            self._ready[shape] = self._ready.pop(shape)
            return self._ready[shape]()
        if self._pool.caller_works and self._decoder.backend.replayable:
            return self._record_job(shape)
        return self._run_new_shape(shape)

    def _pad_spans(self, layout: PassLayout, rows: int) -> None:
        """To the most that so many rows can have, with spans that change nothing."""
        most = min(rows, ceil_div(rows, self._decoder.span_tokens) + len(layout.runs) - 1)
        filler = (rows - 1, 1) if rows > len(layout.ids) else layout.spans[-1]
        layout.spans.extend([filler] * (most - len(layout.spans)))

    def _fill_inputs(self, layout: PassLayout, rows: int, temperatures: list[float]) -> None:
        arrays = self._host_arrays
        tokens = len(layout.ids)
        arrays["positions"][:tokens] = layout.positions
        arrays["sequences"][:tokens] = layout.sequences
        arrays["snapshots"][:tokens] = layout.snapshots
        arrays["padding"][:tokens] = 0
        arrays["spans"][: len(layout.spans)] = layout.spans
        arrays["runs"][: len(layout.runs)] = layout.runs
        arrays["scored_rows"][: len(layout.scored_rows)] = layout.scored_rows
        arrays["temperatures"][: len(temperatures)] = temperatures
        if rows > tokens:
            arrays["positions"][tokens:rows] = 0
            arrays["sequences"][tokens:rows] = self._padding_sequence
            arrays["padding"][tokens:rows] = -1

    def _fill_vectors(
        self,
        kind: forward.PassKind,
        chunks: Sequence[SequenceChunk],
        layout: PassLayout,
        rows: int,
        hidden_states: np.ndarray | None,
    ) -> None:
        decoder = self._decoder
        _, second_width, token_input_width = _vector_widths(decoder, kind)
        parts = [decoder.embed_on_host(np.array(layout.ids))]
        if second_width:
            parts.append(decoder.embed_on_host(np.array(layout.next_ids)) if hidden_states is None else hidden_states)
        if token_input_width:
            parts.append(decoder.token_inputs(chunks))
        free = self._host_arrays["vectors"]
        for part in parts:
            size = rows * part.shape[1]
            free[: part.size] = part.ravel()
            free[part.size : size] = 0
            free = free[size:]

    def _send_pages(self, chunks: Sequence[SequenceChunk]) -> None:
        for row, chunk in enumerate(chunks):
            self._page_table.send(row, chunk.pages)
            if self._window_pages:
                self._window_table.send(row, window_pages(chunk, self._window_pages))

    def _eager_pass(self, shape: _Shape) -> _Pass:
        """A pass of this shape that Python launches, on the fixed buffers."""
        inputs = _views(self._device, self._max_rows)
        vectors = _vectors(inputs.vectors, self._decoder, shape.kind, shape.rows)
        decoding = shape.rows == shape.sequences
        may_pad = not decoding and shape.rows in self.padded_rows and shape.rows - 1 not in (1, *self.padded_rows)
        batch = Batch(
            positions=inputs.positions[: shape.rows],
            sequences=inputs.sequences[: shape.rows],
            page_table=self._page_table.tensor,
            window_table=self._window_table.tensor,
            spans=inputs.spans[: shape.spans],
            runs=inputs.runs[: shape.sequences],
            snapshots=inputs.snapshots[: shape.rows],
            decoding=decoding,
            token_inputs=vectors.token_inputs,
            padding=inputs.padding[: shape.rows, None] if may_pad else None,
        )
        scored = shape.rows if shape.scores_all else shape.sequences
        scored_rows = None if shape.scores_all else inputs.scored_rows[:scored]
        decoder = self._decoder
        embeddings = vectors.embeddings
        second_input = vectors.second_input if vectors.second_input.numel() else None

        def run_on_cpu() -> PassOutputs:
            hidden = forward.hidden_states(decoder, shape.kind, embeddings, second_input, batch, scored_rows)
            scores = decoder.logits(hidden, of_mtp_head=shape.kind == "mtp")
            return PassOutputs([Logits(row) for row in scores.split(1)], hidden.numpy())

        if self._pool.caller_works:
            return run_on_cpu

        words = self._header_words + sum(part.numel() for part in vectors)
        host_input = self._host[:words]
        device_input = self._device[:words]
        host_scores = self._scores[:scored]
        host_summaries = self._summaries[:scored]
        host_hidden = self._hidden_states[:scored]
        logits = [
            Logits(row[None], peaks[None], masses[None])
            for row, (peaks, masses) in zip(host_scores, host_summaries, strict=True)
        ]
        outputs = PassOutputs(logits, host_hidden.numpy())

        def run_on_gpu() -> PassOutputs:
            device_input.copy_(host_input, non_blocking=True)
            hidden = forward.hidden_states(decoder, shape.kind, embeddings, second_input, batch, scored_rows)
            scores = decoder.logits(hidden, of_mtp_head=shape.kind == "mtp")
            host_summaries.copy_(summarize_blocks(scores, inputs.temperatures[:scored]), non_blocking=True)
            host_scores.copy_(scores, non_blocking=True)
            if decoder.mtp:
                host_hidden.copy_(hidden.float(), non_blocking=True)
            return outputs

        return run_on_gpu

    def _record_job(self, shape: _Shape) -> PassOutputs:
        """Run the first pass of a shape with no GPU, and keep it for replay."""
        pool = self._pool
        job, outputs = pool.record(self._eager_pass(shape))
        last_picks = self._decoder.backend.last_picks
        replayed_picks = last_picks.copy()

        def replay() -> PassOutputs:
            pool.run(job)
            last_picks.update(replayed_picks)
            return outputs

        large_jobs = [kept for kept in self._ready if kept.kind != "mtp"]
        if shape.kind != "mtp" and len(large_jobs) >= _KEPT_JOBS:
            del self._ready[large_jobs[0]]
        self._ready[shape] = replay
        return replay()

    def _run_new_shape(self, shape: _Shape) -> PassOutputs:
        """Run a pass that has no graph yet. A step gets one at once, since it will repeat.

        A prompt gets one when its shape comes again: many never do, and capturing all at start-up takes a second.
        """
        eager_pass = self._eager_pass(shape)
        if not self._cuda_graphs:
            self._ready[shape] = eager_pass
            return eager_pass()
        if shape in self._compiled:
            self._ready[shape] = self._capture(eager_pass)
            self._pool.wake()  # a capture outlasts the workers' spinning
            return self._ready[shape]()

        outputs = eager_pass()  # compiles, which a capture must not
        self._compiled.add(shape)
        if shape.kind != "prompt":
            self._decoder.backend.wait()
            self._ready[shape] = self._capture(eager_pass)
        return outputs

    def _capture(self, eager_pass: _Pass) -> _Pass:
        """Runs nothing. The result replays the pass."""
        last_picks = self._decoder.backend.last_picks
        earlier_picks = last_picks.copy()
        shared_memory = self._graphs[0][0].pool() if self._graphs else None
        with capturing(shared_memory) as graph:
            outputs = eager_pass()
        replayed_picks = last_picks.copy()  # the tensors that each replay fills
        last_picks.update(earlier_picks)
        self._graphs.append((graph, eager_pass))

        def replay() -> PassOutputs:
            graph.replay()
            last_picks.update(replayed_picks)
            return outputs

        return replay
