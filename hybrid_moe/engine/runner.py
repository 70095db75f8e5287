"""Runs pieces of sequences through the decoder. What the KV cache holds is its caller's business."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpu_kernels.attention import PAGE
from cpu_kernels.layout import ceil_div
from hybrid_moe.engine.sampling import Logits
from hybrid_moe.engine.steps import Steps
from hybrid_moe.models.decoder import Decoder
from hybrid_moe.models.ops import Batch, Piece
from hybrid_moe.placement.budget import Plan


class Runner:
    def __init__(self, decoder: Decoder, plan: Plan, max_batch: int, graph: bool) -> None:
        self.decoder, self.context, self.chunk, self.graph = decoder, plan.context, plan.chunk, graph
        self.pool, self.device, self.wait = decoder.ops.pool, decoder.ops.device, decoder.backend.wait
        self.pages, self.max_batch = ceil_div(plan.cache, PAGE), min(max_batch, plan.chunk)
        self._table_width = ceil_div(plan.context, PAGE)
        self._counters = [layer.experts.cpu for layer in decoder.routed.values()]
        self._mark: np.ndarray | None = None  # the totals when the last prompt ended; None during one
        self.capture()

    def capture(self) -> None:
        """Compile all that one sequence's decode step needs, and record it. This overwrites the cache."""
        self._steps = Steps(self.decoder, self.max_batch, self._table_width, self.graph)
        self._steps.start([Piece([0], 0, [0], 1)])
        self.wait()
        self.reset_stats()

    def step(self, pieces: Sequence[Piece]) -> list[Logits]:
        """Start on pieces of one token each. Their logits are there after a `wait`."""
        self._decoded += len(pieces)
        return self._steps.start(pieces)

    def _batch(self, pieces: Sequence[Piece]) -> Batch:
        size, lengths = self.decoder.ops.span_tokens, [len(piece.ids) for piece in pieces]
        table, spans, first = np.zeros((len(pieces), self._table_width)), [], 0
        for row, piece, length in zip(table, pieces, lengths, strict=True):
            row[: len(piece.pages)] = piece.pages
            spans += [(first + offset, min(size, length - offset)) for offset in range(0, length, size)]
            first += length
        places = np.concatenate([piece.start + np.arange(len(piece.ids)) for piece in pieces])
        arrays = places, np.arange(len(pieces)).repeat(lengths), table, np.array(spans)
        positions, sequences, pages, runs = (torch.from_numpy(a.astype(np.int32)).to(self.device) for a in arrays)
        return Batch(positions, sequences, pages, runs, decoding=False)

    def run(self, pieces: Sequence[Piece]) -> Sequence[Tensor]:
        """For each piece, the logits [scored, vocabulary] of its last tokens, on the device."""
        ends = np.cumsum([len(piece.ids) for piece in pieces])
        rows = np.concatenate([np.arange(end - piece.scored, end) for piece, end in zip(pieces, ends, strict=True)])
        self._counted, self._mark = self._in_steps(), None
        self.pool.wake()
        try:
            residual = self.decoder.embed(np.concatenate([piece.ids for piece in pieces]))
            logits = self.decoder(residual, self._batch(pieces), torch.from_numpy(rows).to(self.device))
        finally:
            self.wait()
            self._mark = self._totals()
        return logits.split([piece.scored for piece in pieces])

    def copy_page(self, source: int, target: int) -> None:
        for layer in self.decoder.layers:
            if self.device.type == "cpu":  # torch's threads would spin against ours
                layer.cache.numpy()[target] = layer.cache.numpy()[source]
            else:
                layer.cache[target].copy_(layer.cache[source])

    def wipe(self, pages: list[int]) -> None:
        """Attention multiplies a page's unused positions by zero, so what is not finite must not stay there."""
        for layer in self.decoder.layers:
            layer.cache[pages] = 0

    def _totals(self) -> np.ndarray:
        """[layers with experts, 2]: the CPU's picks and nanoseconds, prompts included."""
        return np.array([(cpu.picks.sum(), cpu.stats["nanoseconds"][0]) for cpu in self._counters])

    def _in_steps(self) -> np.ndarray:
        mark = self._mark  # read once, since another thread may be asking
        return self._counted if mark is None else self._counted + self._totals() - mark

    def reset_stats(self) -> None:
        for cpu in self._counters:
            cpu.stats[:], cpu.picks[:] = 0, 0
        self._decoded, self._counted = 0, self._totals()
        self._mark = self._counted

    def stats(self) -> dict[str, Any]:
        picks = self._decoded * self.decoder.spec.top_k
        layers = {
            index: {"hits": max(0, picks - misses), "misses": misses, "cpu_seconds": nanoseconds / 1e9}
            for index, (misses, nanoseconds) in zip(self.decoder.routed, self._in_steps().tolist(), strict=True)
        }
        return {"decoded_tokens": self._decoded, "layers": layers}
