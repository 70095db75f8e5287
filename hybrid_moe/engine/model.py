"""The model that users hold."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from hybrid_moe.config import whole_number
from hybrid_moe.engine.generation import generate_ids
from hybrid_moe.engine.runner import Runner
from hybrid_moe.engine.sampling import Sampler
from hybrid_moe.engine.text import Prompt, Text, TextStream
from hybrid_moe.errors import CheckpointError, ConfigError, quoted

log = logging.getLogger(__name__)

DEFAULT_NEW_TOKENS = 512
new_tokens = whole_number(0, 1 << 40)


def no_tokenizer(model: str) -> CheckpointError:
    return CheckpointError(f"{model} has no tokenizer, so it cannot read text. Add its tokenizer.json to that folder.")


class Model:
    """Made by `hybrid_moe.load`. Calls from several threads take turns."""

    def __init__(self, name: str, runner: Runner, text: Text | None) -> None:
        self._name, self._runner, self._text = name, runner, text
        self._lock, self._busy = threading.RLock(), False

    @contextlib.contextmanager
    def _turn(self) -> Iterator[Runner]:
        device = self._runner.device
        with self._lock, torch.cuda.device(device if device.type == "cuda" else -1), torch.autocast(device.type, enabled=False):
            if self._busy:
                raise ConfigError("The model cannot be called from its own on_text. Call it after generate returns.")
            try:
                self._busy = True
                yield self._runner
            finally:
                self._busy = False
                self._runner.wait()

    def _check(self, length: int, lowest: int, highest: int) -> None:
        spec, context = self._runner.decoder.spec, self._runner.context
        if length > context:
            fix = f", or raise max_context (up to {spec.context_limit})" if length <= spec.context_limit else ""
            raise ConfigError(f"The input has {length} tokens, and the context holds {context}. Shorten it{fix}.")
        if lowest < 0 or highest >= spec.vocabulary:
            raise ConfigError(
                f"There is no token {lowest if lowest < 0 else highest}: ids go from 0 to {spec.vocabulary - 1}. "
                "Use this checkpoint's own tokenizer."
            )

    def __call__(self, input_ids: Tensor) -> Tensor:
        """The float32 logits [batch, tokens, vocabulary] of ids [batch, tokens], on the device of the ids."""
        try:
            ids = torch.as_tensor(input_ids)
        except (TypeError, ValueError, RuntimeError):
            raise ConfigError(f"input_ids must be a tensor [batch, tokens], not {quoted(input_ids)}.") from None
        if ids.ndim != 2 or not ids.numel() or ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
            raise ConfigError(f"input_ids must be integers [batch, tokens], not {ids.dtype} of shape {list(ids.shape)}.")
        rows = ids.tolist()
        self._check(ids.shape[1], min(map(min, rows)), max(map(max, rows)))
        logits = ids.new_empty(*ids.shape, self._runner.decoder.spec.vocabulary, dtype=torch.float32)
        with self._turn() as runner:
            for row, out in zip(rows, logits, strict=True):
                runner.score(row, out)
        return logits

    def generate(
        self,
        prompt: Prompt,
        max_new_tokens: int = DEFAULT_NEW_TOKENS,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        on_text: Callable[[str], object] | None = None,
    ) -> str:
        """Continue a text, or answer a list of chat messages, and return the new text.

        Sampling defaults to the checkpoint's generation_config.json; temperature 0 takes the likeliest token.
        `on_text` receives each piece as it is made.
        """
        if self._text is None:
            raise no_tokenizer(self._name)
        given = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        sampler = Sampler(**self._text.sampling | {key: value for key, value in given.items() if value is not None})
        asked, ids = new_tokens("max_new_tokens", max_new_tokens), self._text.encode(prompt)
        self._check(len(ids), min(ids), max(ids))
        limit = min(asked, self._runner.context + 1 - len(ids))
        stream = TextStream(self._text, ids if isinstance(prompt, str) else [])
        pieces: list[str] = []
        times: list[float] = []

        def emit(token: int | None) -> None:
            times.extend([] if token is None else [time.perf_counter()])
            if piece := stream.add(token):
                pieces.append(piece)
                if on_text:
                    on_text(piece)

        with self._turn() as runner:
            start = time.perf_counter()
            stopped = generate_ids(runner, ids, limit, sampler, self._text.stops, emit)
            emit(None)
        summary = f"{len(ids)} prompt tokens in {(times[0] if times else time.perf_counter()) - start:.2f} s; {len(times)} new"
        summary += f" at {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s" if len(times) > 1 else ""
        log.info(summary + ("" if stopped else "; max_new_tokens reached" if limit == asked else "; the context is full"))
        return "".join(pieces)
