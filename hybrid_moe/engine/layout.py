"""Lays the chunks of a pass out as rows: the contents of a `Batch`, still on the host."""

from collections.abc import Sequence
from typing import NamedTuple

from hybrid_moe.backends.batch import Run, SequenceChunk


class PassLayout(NamedTuple):
    """See `Batch`."""

    ids: list[int]
    next_ids: list[int]
    positions: list[int]
    sequences: list[int]
    spans: list[tuple[int, int]]
    runs: list[Run]
    snapshots: list[int]
    scored_rows: list[int]


def lay_out(chunks: Sequence[SequenceChunk], span_tokens: int) -> PassLayout:
    layout = PassLayout._make([] for _ in PassLayout._fields)
    for sequence, chunk in enumerate(chunks):
        first = len(layout.ids)
        count = len(chunk.ids)
        end = first + count
        layout.ids.extend(chunk.ids)
        layout.next_ids.extend([*chunk.ids[1:], chunk.next_id])
        layout.positions.extend(range(chunk.start, chunk.start + count))
        layout.sequences.extend([sequence] * count)
        layout.spans.extend((row, min(span_tokens, end - row)) for row in range(first, end, span_tokens))
        layout.runs.append(Run(first, count, chunk.state.slot))
        layout.snapshots.extend([-1] * count)
        for order in chunk.state.snapshots:
            layout.snapshots[first + order.after - 1] = order.slot
        layout.scored_rows.extend(range(end - chunk.scored, end))
    return layout


def window_pages(chunk: SequenceChunk, pool: range) -> list[int]:
    """A chunk that no scheduler made, as at start-up or in a benchmark, takes the pool's pages in turn."""
    return list(chunk.window_pages) or [pool[page % len(pool)] for page in chunk.pages]
