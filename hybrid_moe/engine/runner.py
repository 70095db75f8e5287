"""Runs one sequence through the decoder: a prompt in chunks, then decode steps that replay without Python."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from cpu_kernels.attention import PAGE
from cpu_kernels.layout import ceil_div
from hybrid_moe.engine.sampling import Logits, block_peaks
from hybrid_moe.models.decoder import Decoder
from hybrid_moe.models.ops import Batch
from hybrid_moe.placement.budget import Plan


class Runner:
    def __init__(self, decoder: Decoder, plan: Plan, graph: bool) -> None:
        self.decoder, self.context, self.chunk, self.graph = decoder, plan.context, plan.chunk, graph
        self.pool, self.device, self.wait = decoder.ops.pool, decoder.ops.device, decoder.backend.wait
        self.tokens: list[int] = []  # whose keys and values are in the cache
        self._page_table = torch.arange(ceil_div(plan.context, PAGE), dtype=torch.int32, device=self.device)[None]
        # A decode step's whole input: the token's embedding, then its position.
        pinned = self.device.type == "cuda"
        self._host = torch.zeros(decoder.spec.hidden + 1, dtype=torch.float32, device="cpu", pin_memory=pinned)
        self._embedding, self._position = self._host[:-1].numpy(), self._host[-1:].view(torch.int32).numpy()
        scores = torch.zeros(1, decoder.spec.vocabulary, dtype=torch.float32, device="cpu", pin_memory=pinned)
        self._logits = Logits(scores, block_peaks(scores).pin_memory() if pinned else None)
        self.capture()

    def _batch(self, start: int, count: int) -> Batch:
        size = self.decoder.ops.span_tokens
        spans = [(first, min(size, count - first)) for first in range(0, count, size)]
        arrays = np.arange(start, start + count), np.zeros(count), np.array(spans)
        positions, sequences, runs = (torch.from_numpy(array.astype(np.int32)).to(self.device) for array in arrays)
        return Batch(positions, sequences, self._page_table, runs, decoding=False)

    def capture(self) -> None:
        """Compile all that a decode step needs, and record it. This empties the cache."""
        decoder, host, given, out = self.decoder, self._host, self._host.to(self.device), self._logits
        batch = self._batch(0, 1)._replace(positions=given[-1:].view(torch.int32), decoding=True)

        def step() -> Logits:
            if given is not host:
                given.copy_(host, non_blocking=True)
            scores = decoder(given[None, :-1], batch, last=1)
            assert scores is not None
            if out.peaks is None:
                return Logits(scores)
            out.peaks.copy_(block_peaks(scores), non_blocking=True)
            out.scores.copy_(scores, non_blocking=True)
            return out

        self.tokens, self._position[0] = [], 0
        self.pool.wake()
        self._step: Callable[[], Logits] = step
        step()
        self.wait()
        if self.pool.caller_works:
            pool, (job, logits) = self.pool, self.pool.record(step)
            self._step = lambda: pool.run(job) or logits  # type: ignore[func-returns-value]
        elif self.graph:
            graph, self._inputs = torch.cuda.CUDAGraph(), step  # the graph holds addresses, not tensors
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                logits = step()
            self._step = lambda: graph.replay() or logits  # type: ignore[func-returns-value]

    def step(self, token: int) -> Logits:
        """Start on the next token, after a `wait`. Its logits are there after the next `wait`."""
        self.pool.wake()
        self._embedding[:], self._position[0] = self.decoder.embed_on_host(np.array([token]))[0], len(self.tokens)
        logits = self._step()
        self.tokens.append(token)
        return logits

    def _extend(self, ids: Sequence[int], chunk: int, every_token: bool) -> Iterator[Tensor]:
        size = ceil_div(len(ids), ceil_div(len(ids), chunk))  # even, since a short last chunk would cost a whole pass
        for first in range(0, len(ids), size):
            part = ids[first : first + size]
            last = len(part) if every_token else int(first + size >= len(ids))
            self.pool.wake()
            logits = self.decoder(self.decoder.embed(np.array(part)), self._batch(len(self.tokens), len(part)), last)
            self.wait()
            self.tokens += part
            if logits is not None:
                yield logits

    def prefill(self, ids: Sequence[int]) -> Logits:
        """The logits of the last token. A start that the cache already holds is not run again."""
        pairs = enumerate(zip(self.tokens, ids[:-1], strict=False))
        kept = next((index for index, (old, new) in pairs if old != new), min(len(self.tokens), len(ids) - 1))
        del self.tokens[kept:]
        (logits,) = self._extend(ids[kept:], self.chunk, every_token=False)
        return Logits(logits.cpu())

    def score(self, ids: Sequence[int], out: Tensor) -> None:
        """Fill `out` [tokens, vocabulary] with the logits of every token, on any device."""
        self.tokens = []
        chunk = min(self.chunk, max(1, (64 << 20) // self.decoder.spec.vocabulary))
        for logits in self._extend(ids, chunk, every_token=True):
            out[len(self.tokens) - len(logits) : len(self.tokens)] = logits
