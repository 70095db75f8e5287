"""A loaded model's two services, scoring and generation, for one caller at a time."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hybrid_moe.engine.generation import generate_ids
from hybrid_moe.engine.runner import Runner
from hybrid_moe.engine.sampling import Sampler
from hybrid_moe.engine.text import Prompt, Text, TextStream, required
from hybrid_moe.errors import ConfigError

log = logging.getLogger(__name__)


class Session:
    def __init__(self, runner: Runner, text: Text | None) -> None:
        self.runner, self.text = runner, text
        self._lock, self._busy = threading.RLock(), False

    @contextlib.contextmanager
    def _turn(self) -> Iterator[Runner]:
        device = self.runner.device
        with (
            self._lock,
            torch.cuda.device(device if device.type == "cuda" else -1),
            torch.autocast(device.type, enabled=False),
        ):
            if self._busy:
                raise ConfigError("The model cannot be called from its own on_text. Call it after generate returns.")
            try:
                self._busy = True
                yield self.runner
            finally:
                self._busy = False
                self.runner.wait()

    def _check(self, ids: Sequence[int]) -> None:
        length, lowest, highest = len(ids), min(ids), max(ids)
        spec, context = self.runner.decoder.spec, self.runner.context
        if length > context:
            fix = f", or raise max_context (up to {spec.context_limit})" if length <= spec.context_limit else ""
            raise ConfigError(f"The input has {length} tokens, and the context holds {context}. Shorten it{fix}.")
        if lowest < 0 or highest >= spec.vocabulary:
            raise ConfigError(
                f"There is no token {lowest if lowest < 0 else highest}: ids go from 0 to {spec.vocabulary - 1}. "
                "Use this checkpoint's own tokenizer."
            )

    def score(self, ids: Tensor) -> Tensor:
        rows = ids.tolist()
        for row in rows:
            self._check(row)
        logits = ids.new_empty(*ids.shape, self.runner.decoder.spec.vocabulary, dtype=torch.float32)
        with self._turn() as runner:
            for row, out in zip(rows, logits, strict=True):
                runner.score(row, out)
        return logits

    def reply(
        self,
        prompt: Prompt,
        options: Mapping[str, Any],
        on_text: Callable[[str], object],
        on_end: Callable[[], object] = lambda: None,
    ) -> None:
        """`options` are checked values of options.SAMPLING. `on_end` runs before the speed is logged."""
        text = required(self.text)
        sampling, ids = {**text.sampling, **options}, text.encode(prompt)
        self._check(ids)
        asked = sampling.pop("max_new_tokens")
        limit, stream = (
            min(asked, self.runner.context + 1 - len(ids)),
            TextStream(text, ids if isinstance(prompt, str) else []),
        )
        times: list[float] = []

        def emit(token: int) -> None:
            times.append(time.perf_counter())
            if piece := stream.add(token):
                on_text(piece)

        with self._turn() as runner:
            start = time.perf_counter()
            stopped = generate_ids(runner, ids, limit, Sampler(**sampling), text.stops, emit)
        if piece := stream.add(None):
            on_text(piece)
        on_end()
        waited, ending = (
            (times[0] if times else time.perf_counter()) - start,
            "max_new_tokens" if limit == asked else "the end of the context",
        )
        speed = f" at {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s" if len(times) > 1 else ""
        log.info(
            "%d prompt tokens in %.2f s; %d new%s%s",
            len(ids),
            waited,
            len(times),
            "" if stopped else f" (up to {ending})",
            speed,
        )
