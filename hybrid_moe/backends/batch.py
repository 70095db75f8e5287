"""What one forward pass runs: chunks of sequences, and where their tokens belong in the paged KV cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

PREVIOUS_IDS = 7  # that a chunk carries


class SnapshotOrder(NamedTuple):
    """Asks a pass to copy a sequence's recurrent state part of the way through its chunk."""

    after: int  # this many of the chunk's tokens
    slot: int


class StateSlots(NamedTuple):
    """Where a chunk's recurrent state lives. A model with no recurrent layers ignores it."""

    slot: int = 0  # read before the chunk, unless that starts the sequence, and written after it
    snapshots: Sequence[SnapshotOrder] = ()


class Picture(NamedTuple):
    """A run of a prompt's tokens whose embeddings come from a vision tower."""

    embeddings: Tensor  # float32 [tokens, hidden], in RAM
    key: int  # from its bytes, and negative: the prefix cache knows its tokens by this
    rope_offsets: np.ndarray | None = None  # [tokens, frequencies]: M-RoPE's positions, from the picture's first
    bidirectional: bool = False  # with a sliding window, its tokens see its later ones, so no chunk may end inside it
    start: int = 0  # the index of its first token

    @property
    def end(self) -> int:
        return self.start + len(self.embeddings)


class SequenceChunk(NamedTuple):
    """One sequence's part of a pass."""

    ids: Sequence[int]
    start: int  # the position of the first token
    pages: list[int]  # the sequence's block table
    scored: int  # how many of the last tokens need logits
    state: StateSlots = StateSlots()
    adapter: int = -1  # the index of a LoRA adapter, or -1 for none
    temperature: float = 1.0  # at which the GPU prepares the logits for sampling
    next_id: int = 0  # the token after the last, if the prompt has one: an MTP head reads a token ahead
    window_pages: Sequence[int] = ()  # the block table of layers with a sliding window
    previous_ids: Sequence[int] = ()  # up to PREVIOUS_IDS tokens before the first, for n-gram embeddings
    pictures: Sequence[Picture] = ()  # all of the sequence, in order
    window_moves: Sequence[tuple[int, int]] = ()  # pages that each of those layers first copies: from, to

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "SequenceChunk":
        """A chunk that another rank sent, in which every tuple became a list."""
        chunk = cls._make(fields)
        slot, snapshots = chunk.state
        return chunk._replace(state=StateSlots(slot, [SnapshotOrder._make(order) for order in snapshots]))


class Run(NamedTuple):
    """One row of `Batch.runs`: a chunk's rows in the pass, and its slot of recurrent state."""

    first_row: int
    row_count: int
    slot: int


class Batch(NamedTuple):
    """Where the tokens of a pass belong in the paged KV cache. Its indices are int32, and all is on the model's device.

    A CUDA graph has a fixed number of rows, so a pass may end in rows of padding. These are in no run, have a page
    of their own, and must pick no expert. Their output may be anything. A span may be listed more than once.
    """

    positions: Tensor  # [tokens]
    sequences: Tensor  # [tokens]: each token's row of the page table
    page_table: Tensor  # [sequences, pages]
    spans: Tensor  # [spans, 2]: the first row and the length of attention's query blocks, each within one sequence
    runs: Tensor  # [sequences, 3]: a `Run` for each sequence
    snapshots: Tensor  # [tokens]: a slot that receives a copy of the recurrent state after this token, or -1
    decoding: bool  # every token is of a different sequence
    padding: Tensor | None = None  # [tokens, 1]: -1 for padding and 0 for a token, so `ids | padding` masks experts
    window_table: Tensor | None = None  # as `page_table`, for layers with a sliding window
    token_inputs: Tensor | None = None  # float32 [tokens, any]: what the host looked up by id. Zeros for padding
    last_visible: Tensor | None = None  # [tokens]: the last position that each sees, if any sees past its own
    window_moves: Tensor | None = None  # [any, 2]: those of all chunks

    def token_columns(self, columns: slice) -> Tensor:
        assert self.token_inputs is not None
        return self.token_inputs[:, columns]

    def move_window_pages(self, cache: Tensor) -> None:
        """Before the pass writes to a cache of window pages."""
        if self.window_moves is not None:
            sources, targets = self.window_moves.unbind(1)
            cache[targets] = cache[sources]

    def causal(self) -> "Batch":
        return self._replace(last_visible=None)

    def windowed(self) -> "Batch":
        """For a layer whose cache is of window pages."""
        assert self.window_table is not None
        return self._replace(page_table=self.window_table)
