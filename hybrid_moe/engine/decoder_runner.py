"""Runs chunks of sequences through our decoder, on the paged KV cache."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpu_kernels.attention import PAGE
from cpu_kernels.layout import ceil_div
from hybrid_moe.backends.batch import Batch, SequenceChunk
from hybrid_moe.engine import forward
from hybrid_moe.engine.cache_memory import DecoderMemory
from hybrid_moe.engine.graphs import PassGraphs
from hybrid_moe.engine.layout import lay_out, window_pages
from hybrid_moe.engine.pictures import PictureRope, embed_pictures, has_picture_tokens, last_visible
from hybrid_moe.engine.runner import Runner
from hybrid_moe.engine.sampling import Logits
from hybrid_moe.errors import HybridMoeError
from hybrid_moe.kv_cache.radix import RadixCache
from hybrid_moe.kv_cache.recurrent import RecurrentRadixCache
from hybrid_moe.kv_cache.windows import WindowRadixCache, WindowSizes
from hybrid_moe.models.decoder import Decoder
from hybrid_moe.placement.budget import Plan


class DecoderRunner(Runner):
    """Decode steps and short prompts replay `PassGraphs`. Python launches the layers of longer prompts."""

    def __init__(self, decoder: Decoder, plan: Plan, max_batch: int, graph: bool) -> None:
        super().__init__(decoder.spec, decoder.backend, decoder.layer_experts)
        self.decoder = decoder
        self.context = plan.context
        self.chunk = plan.chunk
        self.max_batch = min(max_batch, plan.chunk)
        self.pages = ceil_div(plan.cache, PAGE)
        self.graph = graph
        # AMX and GPU kernels are chosen by the number of rows.
        self.batch_invariant = self.pool.caller_works and not self.pool.isa.tiles
        # With an MTP head: those of the last pass's scored rows, after a `wait`.
        self.hidden_states = np.zeros((0, decoder.spec.hidden_width), np.float32)
        self._plan = plan
        self._picture_rope = PictureRope(decoder.rope_tables, decoder.spec.rope_block)
        runner = weakref.proxy(self)  # a cycle would keep a dropped model's memory until the next collection
        self._memory = DecoderMemory(
            {"pages": decoder.pages, "windows": decoder.windows, "states": decoder.states},
            lambda name, arguments: runner.announce(name, arguments),
        )
        self.capture()

    def capture(self) -> None:
        """Compile all that one sequence's decode step needs, and record it. This overwrites the cache."""
        self.graphs = PassGraphs(self.decoder, self._plan, self.max_batch, self.graph)
        self.step([SequenceChunk([0], 0, [self._plan.padding_page], 1)])
        self.wait()
        self.reset_stats()

    def new_allocator(self) -> RadixCache:
        plan = self._plan
        if plan.states:
            return RecurrentRadixCache(self.pages, self._memory, plan.states, plan.host_states, plan.host_pages)
        if plan.window_pages:
            sizes = WindowSizes(
                self.decoder.window, plan.window_pages, plan.host_windows, plan.window_stride, plan.window_scratch
            )
            return WindowRadixCache(self.pages, self._memory, plan.host_pages, sizes)
        return RadixCache(self.pages, self._memory, plan.host_pages)

    def wipe(self, pages: list[int]) -> None:
        """And all window pages."""
        self._memory.wipe(pages)
        if self._plan.window_pages:
            self._memory.clear("windows")

    def obey(self, name: str, arguments: Sequence[Any]) -> None:
        """Make a call that rank 0 has announced."""
        if name in ("step", "run"):
            getattr(self, name)([SequenceChunk.from_json(fields) for fields in arguments[0]])
            self.wait()
        elif name in ("copy", "swap_out", "swap_in", "wipe", "clear"):
            getattr(self._memory, name)(*arguments)
        else:
            raise HybridMoeError(f"Rank 0 asked for {name!r}, which this rank lacks. Install one version on all.")

    def _replays_prompt(self, chunks: Sequence[SequenceChunk]) -> bool:
        if self.backend.observe:  # a graph would not call it
            return False
        if any(has_picture_tokens(chunk) or chunk.window_moves for chunk in chunks):
            return False
        return self.graphs.pads(chunks) and all(chunk.scored == 1 for chunk in chunks)

    def _rows(self, chunks: Sequence[SequenceChunk], decoding: bool) -> int:
        if decoding or self._replays_prompt(chunks):
            return self.graphs.rows(chunks)
        return super()._rows(chunks, decoding)

    def _step(self, chunks: Sequence[SequenceChunk]) -> list[Logits]:
        self._picture_rope.prepare(chunks)
        logits, self.hidden_states = self.graphs.start("step", chunks)
        return logits

    def run_mtp_head(self, chunks: Sequence[SequenceChunk], hidden_states: np.ndarray) -> list[Logits]:
        """Each chunk's last logits. A chunk's `ids` are the tokens that follow those of its rows of `hidden_states`.

        To the expert cache, this is the end of the last pass.
        """
        with self._reporting_memory(chunks):
            logits, self.hidden_states = self.graphs.start("mtp", chunks, hidden_states)
        self.wait()
        return logits

    def _run(self, chunks: Sequence[SequenceChunk]) -> Sequence[Tensor]:
        self._picture_rope.prepare(chunks)
        if self._replays_prompt(chunks):
            all_logits, self.hidden_states = self.graphs.start("prompt", chunks)
            return [logits.scores for logits in all_logits]
        layout = lay_out(chunks, self.decoder.span_tokens)
        window_table = None
        if self._plan.window_pages:
            window_table = self._page_table([window_pages(chunk, self._plan.window_pool) for chunk in chunks])
        batch = Batch(
            positions=self._to_device(layout.positions),
            sequences=self._to_device(layout.sequences),
            page_table=self._page_table([chunk.pages for chunk in chunks]),
            window_table=window_table,
            spans=self._to_device(layout.spans),
            runs=self._to_device(layout.runs),
            snapshots=self._to_device(layout.snapshots),
            decoding=False,
        )
        if self.decoder.token_input_width:
            batch = batch._replace(token_inputs=torch.from_numpy(self.decoder.token_inputs(chunks)).to(self.device))
        moves = [move for chunk in chunks for move in chunk.window_moves]
        if moves:
            batch = batch._replace(window_moves=self._to_device(moves))
        visible = last_visible(chunks)
        if visible is not None:
            batch = batch._replace(last_visible=self._to_device(visible))
        embeddings = self.decoder.embed(np.array(layout.ids))
        embed_pictures(embeddings, chunks)
        next_embeddings = self.decoder.embed(np.array(layout.next_ids)) if self.decoder.mtp else None
        rows = self._to_device(layout.scored_rows)
        hidden = forward.hidden_states(self.decoder, "prompt", embeddings, next_embeddings, batch, rows)
        logits = self.decoder.logits(hidden)
        if self.decoder.mtp:
            self.hidden_states = hidden.float().cpu().numpy()
        return logits.split([chunk.scored for chunk in chunks])

    def _page_table(self, block_tables: Sequence[list[int]]) -> Tensor:
        page_table = np.zeros((len(block_tables), self._plan.pages_a_sequence), np.int32)
        for row, pages in zip(page_table, block_tables, strict=True):
            row[: len(pages)] = pages
        return self._to_device(page_table)

    def _to_device(self, integers: Any) -> Tensor:
        return torch.from_numpy(np.asarray(integers, np.int32)).to(self.device)
