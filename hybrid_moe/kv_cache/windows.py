"""The prefix cache of a model with sliding windows, whose layers keep only the pages that a window can still reach.

Those layers have a small pool of window pages, and a second block table. A prompt can go on from a cached prefix only
if the last window of that prefix is there. So the windows where later prompts are likely to part from this one, and
the one where each sequence ends, are kept: on the device while there is room, and then in RAM.

A chunk of a prompt can be much longer than a window. Its pages that do not outlive the pass are scratch pages, which
all layers share. If the pool is short, the window that the chunk leaves behind moves to scratch pages too, layer by
layer, and the new window takes its place.
"""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cpu_kernels.attention import PAGE
from cpu_kernels.layout import ceil_div
from hybrid_moe.backends.batch import StateSlots
from hybrid_moe.kv_cache.allocator import BlockTable, CacheMemory
from hybrid_moe.kv_cache.radix import Match, Node, RadixCache
from hybrid_moe.kv_cache.recurrent import snapshot_points

_KEPT_WINDOWS = 4  # of a prompt
_NEEDED_POINTS = 3  # where it went on from, and its two most useful. No other is worth one more pass


class WindowSizes(NamedTuple):
    """What a plan made room for."""

    tokens: int  # in the longest window
    pages: int  # on the device. One more follows them, for padding
    host_pages: int
    stride: int = 1  # in a block table, from one page of the pool to the next
    scratch_pages: int = 0  # which follow the padding page, with a stride of 1


class WindowPool:
    """Owns all window pages. Each belongs to a node of the radix tree, and holds the same tokens as its page does."""

    def __init__(self, sizes: WindowSizes, memory: CacheMemory) -> None:
        self._memory = memory
        self._free = list(reversed(range(sizes.pages)))
        self._free_on_host = list(reversed(range(sizes.host_pages)))
        self.on_device: dict[Node, int] = {}
        self._on_host: dict[Node, int] = {}  # least recently used first
        self._holders: Counter[Node] = Counter()
        self._kept: set[Node] = set()  # worth a place in RAM
        self._idle_kept: dict[Node, None] = {}  # on the device with no holder, oldest first
        self._idle_others: dict[Node, None] = {}

    @property
    def available(self) -> int:
        return self.spare + len(self._idle_kept)

    @property
    def spare(self) -> int:
        """Pages that can be taken without moving any to RAM."""
        return len(self._free) + len(self._idle_others)

    def __contains__(self, node: Node) -> bool:
        return node in self.on_device or node in self._on_host

    def is_held(self, node: Node) -> bool:
        return node in self._holders

    def is_shared(self, node: Node) -> bool:
        return self._holders[node] > 1

    def hold(self, nodes: Sequence[Node]) -> None:
        """Give these nodes pages on the device, with what was cached of them. There must be enough `available`."""
        in_ram = {node: self._on_host.pop(node) for node in nodes if node in self._on_host}
        for node in nodes:
            self._holders[node] += 1
            self._idle_kept.pop(node, None)
            self._idle_others.pop(node, None)
        for node in nodes:
            if node not in self.on_device:
                self.on_device[node] = self._take()
            if node in in_ram:
                self._memory.swap_in("windows", in_ram[node], self.on_device[node])
                self._free_on_host.append(in_ram[node])

    def let_go(self, node: Node, keep: bool) -> None:
        if keep:
            self._kept.add(node)
        self._holders[node] -= 1
        if not self._holders[node]:
            del self._holders[node]
            idle = self._idle_kept if node in self._kept else self._idle_others
            idle[node] = None

    def hand_over(self, node: Node, twin: Node) -> None:
        """The one holder of `node` now holds `twin`, which has the same tokens."""
        if twin not in self.on_device:
            self.forget(twin)
            self.on_device[twin] = self.on_device.pop(node)
        self.hold([twin])
        self.forget(node)

    def forget(self, node: Node) -> None:
        if node in self.on_device:
            self._free.append(self.on_device.pop(node))
        if node in self._on_host:
            self._free_on_host.append(self._on_host.pop(node))
        self._kept.discard(node)
        for nodes in (self._holders, self._idle_kept, self._idle_others):
            nodes.pop(node, None)

    def evict(self, node: Node) -> None:
        """Free the device's page of a node that has no holder."""
        if node in self._kept:
            self._move_to_ram(node)
        else:
            self.forget(node)

    def _take(self) -> int:
        if not self._free:
            self.evict(next(iter(self._idle_others or self._idle_kept)))
        return self._free.pop()

    def _move_to_ram(self, node: Node) -> None:
        if not self._free_on_host and self._on_host:
            self.forget(next(iter(self._on_host)))
        if not self._free_on_host:
            self.forget(node)
            return
        del self._idle_kept[node]
        self._on_host[node] = self._free_on_host.pop()
        self._memory.swap_out("windows", self.on_device[node], self._on_host[node])
        self._free.append(self.on_device.pop(node))


@dataclass
class _Held:
    """A running sequence holds the window pages from `first` to the end of its `BlockTable.window_pages`."""

    first: int
    points: list[int]  # the lengths whose windows are kept, the most useful first
    in_scratch: set[int] = field(default_factory=set)  # but for these, of the pass in flight


class _ChunkPages(NamedTuple):
    """What a chunk needs, as indices into a block table."""

    lasting: list[int]  # new pages that outlive the pass
    passing: list[int]  # the other new ones
    recycled: list[int]  # old ones that make room for the lasting, if the pool has too few


class WindowRadixCache(RadixCache):
    """A sequence's `window_pages` name the padding page wherever its window has moved on."""

    def __init__(self, pages: int, memory: CacheMemory, host_pages: int, sizes: WindowSizes) -> None:
        super().__init__(pages, memory, host_pages)
        self._window = sizes.tokens
        self._stride = sizes.stride
        self._padding_page = sizes.pages * sizes.stride
        first_scratch = self._padding_page + sizes.stride
        self._free_scratch = list(range(first_scratch, first_scratch + sizes.scratch_pages))
        self._pool = WindowPool(sizes, memory)
        self._held: dict[BlockTable, _Held] = {}

    def _first_page(self, length: int) -> int:
        """Of the window that ends at `length`."""
        return max(0, length - self._window) // PAGE

    def _table_entry(self, node: Node) -> int:
        return self._pool.on_device[node] * self._stride

    def _is_kept(self, table: BlockTable, index: int) -> bool:
        """With a page more than the window, for a prompt that parts a little earlier."""
        points = self._held[table].points
        return any(self._first_page(point) - 1 <= index < ceil_div(point, PAGE) for point in points)

    def _resumable(self, match: Match) -> int:
        """The longest part of a match whose last window is there."""
        nodes = [*match.full, match.partial]
        for length in (match.length, *range(len(match.full) * PAGE, 0, -PAGE)):
            if all(node in self._pool for node in nodes[self._first_page(length) : ceil_div(length, PAGE)]):
                return length
        return 0

    def claim(
        self, tokens: list[int], reusable: int, spare: int = 0, adapter: int = -1, turn_ends: Container[int] = ()
    ) -> BlockTable | None:
        match = self._match(tokens[:reusable], adapter)
        length = self._resumable(match)
        first = self._first_page(length)
        cached = [*match.full, match.partial][first : ceil_div(length, PAGE)]
        needed = 1 + sum(not self._pool.is_held(node) for node in cached)
        whole_window = min(ceil_div(len(tokens), PAGE), ceil_div(self._window, PAGE) + 1)
        if max(needed, whole_window) + spare > self._pool.available:
            return None
        if not self._has_room(self._match(tokens[:length], adapter), len(tokens), spare):
            return None

        self._pool.hold(cached)
        window_pages = [self._table_entry(node) for node in cached]
        table = super().claim(tokens, length, spare, adapter)
        assert table is not None
        table.window_pages = [self._padding_page] * first + window_pages
        points = snapshot_points(tokens, length, match.length, turn_ends)[:_KEPT_WINDOWS]
        self._held[table] = _Held(first, [length, *points])
        if length % PAGE and self._paths[table][1 + length // PAGE] is not match.partial:
            self._copy_last_page(table, match.partial)
        self._hold_up_to(table, length + 1)
        return table

    def _copy_last_page(self, table: BlockTable, shared: Node) -> None:
        """The sequence writes in a copy of the node that it goes on from."""
        source = table.window_pages.pop() // self._stride
        self._hold_up_to(table, table.length)
        target = table.window_pages[-1] // self._stride
        if target != source:  # they are equal if `shared` has just been evicted
            self._memory.copy("windows", source, target)
        if self._pool.is_held(shared):
            self._pool.let_go(shared, keep=False)

    def _hold_up_to(self, table: BlockTable, length: int) -> int:
        """Take window pages for `length` tokens, as far as there are any. How many tokens they hold."""
        while len(table.window_pages) * PAGE < length and self._pool.available:
            node = self._paths[table][1 + len(table.window_pages)]
            self._pool.hold([node])
            table.window_pages.append(self._table_entry(node))
        return min(length, len(table.window_pages) * PAGE)

    def grow(self, table: BlockTable, length: int) -> bool:
        """Window pages are taken for the next token only."""
        next_length = min(length, table.length + 1)
        return super().grow(table, length) and self._hold_up_to(table, next_length) == next_length

    def _chunk_pages(self, table: BlockTable, end: int) -> _ChunkPages | None:
        """For a chunk up to this length. None if there are too few pages."""
        new = range(len(table.window_pages), ceil_div(end, PAGE))
        first_needed = self._first_page(end)
        unneeded = [index for index in new if index < first_needed and not self._is_kept(table, index)]
        passing = unneeded[: max(0, len(new) - self._pool.spare)]  # a later prompt may still want the others
        lasting = sorted(set(new).difference(passing))
        lacking = max(0, len(lasting) - self._pool.available)
        unfinished = table.length // PAGE  # if it is to be kept, the pass must write it in place
        movable_end = unfinished if self._is_kept(table, unfinished) else unfinished + 1
        left_behind = range(self._held[table].first, min(first_needed, movable_end) if lacking else 0)
        recyclable = [index for index in left_behind if not self._pool.is_shared(self._paths[table][1 + index])]
        if lacking > len(recyclable) or lacking + len(passing) > len(self._free_scratch):
            return None
        return _ChunkPages(lasting, passing, recyclable[:lacking])

    def chunk_room(self, table: BlockTable, count: int) -> int:
        end = table.length + count
        points = self._held[table].points
        while self._chunk_pages(table, end) is None:
            optional = [point for point in points[_NEEDED_POINTS:] if table.length < point < end]
            if optional:
                points.remove(optional[-1])
            else:
                end = (end - 1) // PAGE * PAGE
        return end - table.length

    def launch(self, table: BlockTable, count: int) -> StateSlots:
        end = table.length + count
        if end <= len(table.window_pages) * PAGE:
            return StateSlots()
        pages = self._chunk_pages(table, end)
        assert pages is not None
        nodes = self._paths[table][1:]
        entries = table.window_pages
        entries += [self._padding_page] * (ceil_div(end, PAGE) - len(entries))
        for index in pages.recycled:
            self._pool.let_go(nodes[index], self._is_kept(table, index))
            self._pool.evict(nodes[index])
            table.window_moves.append((entries[index], self._take_scratch(table, index)))
        for index in pages.passing:
            self._take_scratch(table, index)
        for index in pages.lasting:
            self._pool.hold([nodes[index]])
            entries[index] = self._table_entry(nodes[index])
        return StateSlots()

    def _take_scratch(self, table: BlockTable, index: int) -> int:
        self._held[table].in_scratch.add(index)
        table.window_pages[index] = self._free_scratch.pop()
        return table.window_pages[index]

    def _let_go(self, table: BlockTable, index: int, keep: bool) -> None:
        in_scratch = self._held[table].in_scratch
        if index in in_scratch:
            in_scratch.remove(index)
            self._free_scratch.append(table.window_pages[index])
        else:
            self._pool.let_go(self._paths[table][1 + index], keep)
        table.window_pages[index] = self._padding_page

    def draft_room(self, table: BlockTable, drafts: int) -> int:
        first_draft = table.length + 1
        return self._hold_up_to(table, first_draft + super().draft_room(table, drafts)) - first_draft

    def commit(self, table: BlockTable, tokens: Sequence[int], count: int) -> None:
        super().commit(table, tokens, count)
        table.window_moves = []
        if table.tainted:
            return
        held = self._held[table]
        for index in range(held.first, self._first_page(table.length)):
            self._let_go(table, index, self._is_kept(table, index))
            held.first = index + 1

    def _replace(self, table: BlockTable, index: int, twin: Node) -> None:
        if index not in self._held[table].in_scratch:
            self._pool.hand_over(self._paths[table][1 + index], twin)
            table.window_pages[index] = self._table_entry(twin)
        super()._replace(table, index, twin)

    def release(self, table: BlockTable) -> None:
        first = self._held[table].first
        if table.tainted:  # scratch pages need no wiping: a pass writes each whole
            nodes = self._paths[table][1 + first : 1 + len(table.window_pages)]
            unfinished = [node for node in nodes if len(node.tokens) < PAGE and self._pool.is_held(node)]
            self._memory.wipe([self._pool.on_device[node] for node in unfinished], "windows")
        for index in range(first, len(table.window_pages)):
            self._let_go(table, index, keep=True)
        del self._held[table]
        super().release(table)

    def _drop(self, node: Node) -> None:
        self._pool.forget(node)
        super()._drop(node)
