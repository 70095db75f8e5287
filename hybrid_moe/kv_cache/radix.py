"""The prefix cache: a radix tree with one page of the KV cache a node, so sequences that start alike share pages.

Pages that no sequence uses leave the device for RAM when their room is needed, and come back by copy. They leave from
the end of a prompt, so the nodes in RAM are the bottom of the tree.
"""

import collections
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cpu_kernels.attention import PAGE
from cpu_kernels.layout import ceil_div
from hybrid_moe.kv_cache.allocator import BlockTable, CacheMemory, KVAllocator, common_length


@dataclass(eq=False)
class Node:
    """A page, and the tokens whose keys and values it is known to hold. Only a full page has several users."""

    page: int  # on the device, unless the node is in RAM
    parent: "Node | None"
    tokens: list[int] = field(default_factory=list)
    children: list["Node"] = field(default_factory=list)
    users: int = 0
    host_page: int | None = None  # if it is in RAM


class Match(NamedTuple):
    """The cached start of a sequence."""

    full: list[Node]  # the pages that match whole
    partial: Node  # the page that goes on furthest from there...
    partial_length: int  # ...and for how many tokens, which may be none

    @property
    def length(self) -> int:
        return len(self.full) * PAGE + self.partial_length


class RadixCache(KVAllocator):
    """Pages of sequences that have ended stay until their room is needed, and then go least recently used first."""

    def __init__(self, pages: int, memory: CacheMemory, host_pages: int = 0) -> None:
        self._memory = memory
        self._free = list(reversed(range(pages)))
        self._free_on_host = list(reversed(range(host_pages)))
        self._roots: dict[int, Node] = collections.defaultdict(lambda: Node(-1, None))  # by adapter
        self._idle: dict[Node, None] = {}  # with no users, oldest first. A node comes after all its descendants
        self._on_host: dict[Node, None] = {}  # in the same order
        self._paths: dict[BlockTable, list[Node]] = {}  # each running sequence's nodes, with its root first

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def _match(self, tokens: list[int], adapter: int) -> Match:
        full: list[Node] = []
        node = self._roots[adapter]
        while node.children:
            wanted = tokens[len(full) * PAGE : (len(full) + 1) * PAGE]
            if len(node.children) == 1:  # as most are, and a long history has thousands
                node = node.children[0]
            else:  # among equals, the one with the fewest tokens: it may be extended in place
                node = max(node.children, key=lambda child: (common_length(child.tokens, wanted), -len(child.tokens)))
            length = common_length(node.tokens, wanted)
            if length < PAGE:
                return Match(full, node, length)
            full.append(node)
        return Match(full, node, 0)

    def _use(self, node: Node) -> None:
        node.users += 1
        self._idle.pop(node, None)
        self._on_host.pop(node, None)

    def _append(self, table: BlockTable, node: Node) -> None:
        """A node that the table uses already."""
        if node.host_page is not None:
            node.page = self._take_page()
            self._memory.swap_in("pages", node.host_page, node.page)
            self._free_on_host.append(node.host_page)
            node.host_page = None
        self._paths[table].append(node)
        table.pages.append(node.page)

    def _drop(self, node: Node) -> None:
        assert node.parent is not None
        node.parent.children.remove(node)
        if node.host_page is None:
            self._free.append(node.page)
        else:
            self._free_on_host.append(node.host_page)

    def _evict(self, node: Node) -> None:
        """Move it to RAM, in place of the oldest there if that is full."""
        del self._idle[node]
        if not self._free_on_host and self._on_host:
            oldest = next(iter(self._on_host))
            del self._on_host[oldest]
            self._drop(oldest)
        if not self._free_on_host:
            self._drop(node)
            return
        node.host_page = self._free_on_host.pop()
        self._on_host[node] = None
        self._memory.swap_out("pages", node.page, node.host_page)
        self._free.append(node.page)

    def _take_page(self) -> int:
        if not self._free:
            self._evict(next(iter(self._idle)))
        return self._free.pop()

    def _has_room(self, match: Match, length: int, spare: int) -> bool:
        shared_with_running = sum(node.users > 0 for node in match.full)
        return ceil_div(length, PAGE) - shared_with_running + spare <= self.available

    def claim(
        self, tokens: list[int], reusable: int, spare: int = 0, adapter: int = -1, turn_ends: Container[int] = ()
    ) -> BlockTable | None:
        match = self._match(tokens[:reusable], adapter)
        if not self._has_room(match, len(tokens), spare):
            return None
        table = BlockTable(length=match.length, adapter=adapter)
        self._paths[table] = [self._roots[adapter]]
        partial = match.partial
        extends = match.partial_length and match.partial_length == len(partial.tokens) and not partial.users
        nodes = [*match.full, partial] if extends else match.full
        for node in nodes:  # first, so that none is evicted for another
            self._use(node)
        if match.partial_length and not extends:
            self._append_with_copy(table, nodes, partial, match.partial_length)
        else:
            for node in nodes:
                self._append(table, node)
        self._add_pages(table, len(tokens))
        return table

    def _append_with_copy(self, table: BlockTable, nodes: list[Node], source: Node, length: int) -> None:
        """These nodes, and then a page to write in that starts with the first `length` tokens of `source`."""
        in_ram = source.host_page
        self._on_host.pop(source, None)  # so that it is not dropped meanwhile
        for node in nodes:  # if any of them is in RAM, so is the source
            self._append(table, node)
        self._add_pages(table, len(table.pages) * PAGE + 1)
        own_node = self._paths[table][-1]
        own_node.tokens = source.tokens[:length]
        if in_ram is not None:
            self._memory.swap_in("pages", in_ram, own_node.page)
            self._on_host[source] = None
        elif own_node.page != source.page:  # they are equal if that very page has just been evicted
            self._memory.copy("pages", source.page, own_node.page)

    def _add_pages(self, table: BlockTable, length: int) -> bool:
        while len(table.pages) * PAGE < length:
            if not self.available:
                return False
            parent = self._paths[table][-1]
            node = Node(self._take_page(), parent, users=1)
            parent.children.append(node)
            self._append(table, node)
        return True

    def grow(self, table: BlockTable, length: int) -> bool:
        return self._add_pages(table, length)

    def draft_room(self, table: BlockTable, drafts: int) -> int:
        self.grow(table, table.length + 1 + drafts)
        return min(drafts, len(table.pages) * PAGE - table.length - 1)

    def commit(self, table: BlockTable, tokens: Sequence[int], count: int) -> None:
        first_page = table.length // PAGE
        table.length += count
        if table.tainted:
            self._paths[table][1 + first_page].tokens = []  # or another sequence might copy the page
            return
        for index in range(first_page, ceil_div(table.length, PAGE)):
            node = self._paths[table][1 + index]
            node.tokens = list(tokens[index * PAGE : min(table.length, (index + 1) * PAGE)])
            if len(node.tokens) == PAGE:
                self._merge_with_twin(table, index)

    def _merge_with_twin(self, table: BlockTable, index: int) -> None:
        """If a page that has just been filled was in the tree already, use the older: one path leads to each prefix."""
        path = self._paths[table]
        parent, node = path[index : index + 2]
        twin = next((other for other in parent.children if other is not node and other.tokens == node.tokens), None)
        if twin is not None:
            self._replace(table, index, twin)

    def _replace(self, table: BlockTable, index: int, twin: Node) -> None:
        path = self._paths[table]
        node = path[1 + index]
        for child in node.children:
            child.parent = twin
        twin.children += node.children
        if twin.host_page is not None:  # it takes the page that is on the device
            twin.page = node.page
            node.host_page = twin.host_page
            twin.host_page = None
        self._drop(node)
        self._use(twin)
        path[1 + index] = twin
        table.pages[index] = twin.page

    def release(self, table: BlockTable) -> None:
        nodes = self._paths.pop(table)[1:]
        if table.tainted:
            unfinished = [node for node in nodes if len(node.tokens) < PAGE]
            self._memory.wipe([node.page for node in unfinished])
            for node in unfinished:
                node.tokens = []
        for node in reversed(nodes):
            node.users -= 1
            if node.users:
                continue
            if node.tokens:
                self._idle[node] = None
            else:
                self._drop(node)
