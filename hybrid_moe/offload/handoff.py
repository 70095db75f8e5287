"""How the GPU and the CPU workers pass a layer's input and output: a mailbox and flags, in pinned RAM."""

import logging
import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cpu_kernels import scheduler
from cpu_kernels.experts import FORECAST
from cpu_kernels.pool import Job, Pool
from gpu_kernels import handoff as kernels
from hybrid_moe.config import MAX_BATCH
from hybrid_moe.errors import HybridMoeError
from hybrid_moe.offload.layer_experts import LayerExperts

log = logging.getLogger(__name__)

FLAG_TOKENS = MAX_BATCH  # in a pass of more tokens, some experts in RAM are streamed to the GPU

# A wait outlasts a host that is swapping.
_LEAST_SECONDS = 20.0
_LEAST_BYTES_A_SECOND = 100e6


class Handoff:
    """The mailbox, and a job for each layer that computes what is in it.

    With flags, the GPU starts that job and waits for it by itself. Without, the host does, after a CUDA event.
    """

    def __init__(
        self, pool: Pool, device: torch.device, layers: Sequence[LayerExperts], top_k: int, capacity: int
    ) -> None:
        self.pool = pool
        self.device = device
        hidden = layers[0].layout.hidden
        self.mailbox = kernels.Mailbox(
            x=self._pinned(capacity, hidden),
            ids=self._pinned(capacity, top_k, dtype=torch.int32),
            weights=self._pinned(capacity, top_k),
            reply=self._pinned(capacity, hidden),
            tokens=self._pinned(1, dtype=torch.int64),
        )
        self._flags = kernels.Flags(
            bell=self._pool_word(scheduler.BELL),
            done=self._pool_word(scheduler.DONE),
            failed=self._pinned(1, dtype=torch.int64),
            gave_up=torch.zeros(1, dtype=torch.int64, device=device),
            pending=torch.zeros(1, dtype=torch.int64, device=device),
        )
        self._failed = self._flags.failed.numpy()
        self._posted_ids = self.mailbox.ids.numpy()
        self._sent = torch.cuda.Event() if device.type == "cuda" else None

        predictions = self._pinned(len(layers), FORECAST, dtype=torch.int32).fill_(-1)
        self._predictions = dict(zip(layers, predictions, strict=True))
        for layer, prediction in self._predictions.items():
            layer.cpu.forecast = prediction.numpy()
        arrays = [part.numpy() for part in self.mailbox]
        self._jobs = {layer: Job(layer.cpu.stages(*arrays)) for layer in layers}
        self._prefetch_jobs = {layer: layer.cpu.hint() for layer in layers}
        self._prefetch_flag = self._pool_word(scheduler.HINT)

        self.flags_work = self._test_flags(layers[0], top_k)
        if not self.flags_work:
            log.warning("The GPU does not see flags in pinned RAM: using CUDA events and no graph, which is slower")

    def _pinned(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device="cpu", pin_memory=self.device.type == "cuda")

    def _pool_word(self, offset: int) -> Tensor:
        return torch.from_numpy(self.pool.state[offset : offset + 8]).view(torch.int64)

    def _test_flags(self, layer: LayerExperts, top_k: int) -> bool:
        """One round trip, for a pick of a CPU expert on an input of zeros."""
        x = torch.zeros(1, layer.layout.hidden, device=self.device)
        ids = torch.full((1, top_k), layer.on_cpu[0], dtype=torch.int32, device=self.device)
        weights = torch.ones_like(ids, dtype=torch.float32)
        no_slots = torch.full_like(layer.table, -1)
        out = torch.empty_like(x)
        self.mailbox.reply[0] = torch.nan
        self.pool.wake()
        kernels.dispatch(x, ids, weights, no_slots, self.mailbox, self._flags, self._jobs[layer].address)
        kernels.collect(None, ids, weights, no_slots, out, self.mailbox.reply, self._flags, _LEAST_SECONDS)
        seen = out.cpu()  # waits for the GPU, which only then has had its chance to give up
        if not self._failed[0] and torch.equal(seen.isnan(), self.mailbox.reply[:1].isnan()):
            return True
        self._flags.bell[0] = 0
        time.sleep(0.1)  # for a job that the workers did start
        self._flags.done[0] = 1
        self._failed[0] = 0
        return False

    def send(self, layer: LayerExperts, x: Tensor, ids: Tensor, weights: Tensor, table: Tensor, by_flags: bool) -> None:
        """Post the picks that have no slot in `table`. Without flags, `submit_from_host` must follow."""
        flags = self._flags if by_flags else None
        kernels.dispatch(x, ids, weights, table, self.mailbox, flags, self._jobs[layer].address)
        if self._sent and not by_flags:
            self._sent.record()

    def submit_from_host(self, layer: LayerExperts, withdrawn: np.ndarray | None = None, tokens: int = 0) -> None:
        """Start the workers on what was sent, less the picks of its `tokens` tokens at whose ids `withdrawn` is set."""
        if self._sent:
            self._sent.synchronize()
        if withdrawn is not None:
            ids = self._posted_ids[:tokens]
            ids[withdrawn[ids]] = -1
        self.pool.submit(self._jobs[layer])

    def post_prediction(self, layer: LayerExperts, ids: Tensor) -> None:
        """Tell the workers what one token will probably pick in a later layer. It changes no result."""
        prefetch_job = self._prefetch_jobs[layer]
        kernels.post_misses(ids, layer.table, self._predictions[layer], self._prefetch_flag, prefetch_job)

    def receive(
        self,
        layer: LayerExperts,
        results: Tensor | None,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        table: Tensor,
        by_flags: bool,
    ) -> Tensor:
        """Wait for the CPU's reply, and add the GPU's `results` for the picks that have a slot in `table`.

        With `by_flags` the summing kernel itself waits, which suits a few tokens: its programs hold their SMs.
        """
        deadline = _LEAST_SECONDS + ids.numel() * layer.layout.nbytes / _LEAST_BYTES_A_SECOND
        if not self.flags_work:
            self.pool.sync()
        elif not by_flags:  # the GPU waits, so that Python can queue the next layer meanwhile
            kernels.wait(self._flags, deadline)
        flags = self._flags if by_flags else None
        return kernels.collect(results, ids, weights, table, torch.empty_like(x), self.mailbox.reply, flags, deadline)

    def check(self) -> None:
        """Raise if any wait has passed its deadline."""
        if self._failed[0]:
            raise HybridMoeError(
                "The CPU experts did not answer the GPU in time, so the output was discarded. The process may have "
                "been suspended, or the machine may be swapping. Load the model again."
            )
