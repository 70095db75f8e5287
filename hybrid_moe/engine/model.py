"""The model that users hold."""

from collections.abc import Callable

import torch
from torch import Tensor

from hybrid_moe.engine.session import Session
from hybrid_moe.engine.text import Prompt
from hybrid_moe.errors import ConfigError, quoted
from hybrid_moe.options import DEFAULT_NEW_TOKENS, SAMPLING


class Model:
    """Made by `hybrid_moe.load`. Calls from several threads take turns."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def __call__(self, input_ids: Tensor) -> Tensor:
        """The float32 logits [batch, tokens, vocabulary] of ids [batch, tokens], on the device of the ids."""
        try:
            ids = torch.as_tensor(input_ids)
        except (TypeError, ValueError, RuntimeError):
            raise ConfigError(f"input_ids must be a tensor [batch, tokens], not {quoted(input_ids)}.") from None
        if ids.ndim != 2 or not ids.numel() or ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
            raise ConfigError(
                f"input_ids must be integers [batch, tokens], not {ids.dtype} of shape {list(ids.shape)}."
            )
        return self._session.score(ids)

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
        given = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        options = {key: SAMPLING[key](key, value) for key, value in given.items() if value is not None}
        options["max_new_tokens"] = SAMPLING["max_new_tokens"]("max_new_tokens", max_new_tokens)
        pieces: list[str] = []

        def keep(piece: str) -> None:
            pieces.append(piece)
            if on_text:
                on_text(piece)

        self._session.reply(prompt, options, keep)
        return "".join(pieces)
