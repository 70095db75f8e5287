"""What the scheduler asks of a KV cache's bookkeeping, and what that asks of the cache's memory."""

import abc
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from hybrid_moe.backends.batch import StateSlots

# Pages of keys and values, those of layers with a sliding window, or slots of recurrent state.
MemoryKind = Literal["pages", "windows", "states"]


@dataclass(eq=False)
class BlockTable:
    """One sequence's pages, which hold its first `length` tokens."""

    pages: list[int] = field(default_factory=list)
    window_pages: list[int] = field(default_factory=list)  # the same for layers with a sliding window
    window_moves: list[tuple[int, int]] = field(default_factory=list)  # see `SequenceChunk`. Set by `launch`
    length: int = 0
    adapter: int = -1  # only sequences with the same LoRA adapter share pages
    tainted: bool = False  # a pass failed or overflowed: nothing written since may reach another sequence


class CacheMemory(Protocol):
    """Moves the contents of the cache. Each call takes effect before the next pass."""

    def copy(self, kind: MemoryKind, source: int, target: int) -> None: ...

    def swap_out(self, kind: MemoryKind, source: int, host_target: int) -> None:
        """Copy from the device to a numbered place in RAM."""

    def swap_in(self, kind: MemoryKind, host_source: int, target: int) -> None: ...

    def wipe(self, pages: list[int], kind: MemoryKind = "pages") -> None:
        """Zero pages. Attention multiplies a page's unused positions by zero, which does not remove a NaN."""


class KVAllocator(abc.ABC):
    """What a KV cache holds, and for whom. A sequence is claimed, launched and committed in turns, and released."""

    @property
    @abc.abstractmethod
    def available(self) -> int:
        """Pages that no running sequence uses."""

    @abc.abstractmethod
    def claim(
        self, tokens: list[int], reusable: int, spare: int = 0, adapter: int = -1, turn_ends: Container[int] = ()
    ) -> BlockTable | None:
        """Pages for all `tokens`, with up to `reusable` already in them. None unless `spare` pages would be left.

        `turn_ends` are the tokens that end a message of a conversation.
        """

    @abc.abstractmethod
    def grow(self, table: BlockTable, length: int) -> bool:
        """Make room for `length` tokens, if there is any."""

    def chunk_room(self, table: BlockTable, count: int) -> int:
        """How many of the next `count` tokens one pass can take. After a `claim` or a `grow` it is at least one."""
        return count

    def launch(self, table: BlockTable, count: int) -> StateSlots:
        """The next `count` tokens are about to run."""
        return StateSlots()

    def draft_room(self, table: BlockTable, drafts: int) -> int:
        """How many of so many draft tokens could follow the next token, and be taken back if they are wrong."""
        return 0

    def launch_drafts(self, table: BlockTable, drafts: int) -> StateSlots:
        """The next token is about to run, and drafts after it. `commit` may then keep any number of the drafts."""
        return StateSlots()

    @abc.abstractmethod
    def commit(self, table: BlockTable, tokens: Sequence[int], count: int) -> None:
        """The next `count` of a sequence's tokens have been written."""

    @abc.abstractmethod
    def release(self, table: BlockTable) -> None: ...


def common_length(first: list[int], second: list[int]) -> int:
    """Of the prefix that two sequences share."""
    shorter = min(len(first), len(second))
    if first[:shorter] == second[:shorter]:
        return shorter
    return next(index for index in range(shorter) if first[index] != second[index])
