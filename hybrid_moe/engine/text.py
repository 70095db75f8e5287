"""A checkpoint's tokenizer, chat template and generation defaults."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
from transformers import AutoTokenizer

from hybrid_moe.checkpoint.shards import read_json
from hybrid_moe.checkpoint.source import TOKENIZER_FILES
from hybrid_moe.errors import CheckpointError, ConfigError, one_line, quoted
from hybrid_moe.options import DEFAULTS

MAX_CHARACTERS = 16 << 20

Prompt = str | Sequence[Mapping[str, Any]]


class Text:
    def __init__(self, folder: Path, config: Mapping[str, Any]) -> None:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            if (folder / name).exists():
                read_json(folder / name)  # for its messages about cut-off files and Git LFS pointers
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        except Exception as error:  # tokenizers raises plain Exception
            raise CheckpointError(
                f"The tokenizer in {folder} does not load: {one_line(error)}. Download it again."
            ) from None
        self._tokenizer.model_max_length = 1 << 40  # the model checks lengths itself
        path = folder / "generation_config.json"
        given = {key: value for key, value in (read_json(path) if path.exists() else {}).items() if value is not None}
        ends = given.get("eos_token_id", config.get("eos_token_id"))
        ends = [*(ends if isinstance(ends, list) else [ends]), self._tokenizer.eos_token_id]
        self.stops = frozenset(token for token in ends if isinstance(token, int))
        self.sampling = {
            key: parse(f"{key} in {path}", given.get(key, usual)) for key, (parse, usual) in DEFAULTS.items()
        }
        if not given.get("do_sample"):
            self.sampling["temperature"] = 0

    def _render(self, messages: Any) -> str:
        shaped = isinstance(messages, list | tuple) and all(
            isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))
            for message in messages
        )
        if not shaped or not messages:
            raise ConfigError(
                f'A prompt is text, or a list such as [{{"role": "user", "content": "Hi"}}], not {quoted(messages)}.'
            )
        if not self._tokenizer.chat_template:
            raise CheckpointError("This checkpoint has no chat template. Give plain text, or use its instruct version.")
        try:
            return self._tokenizer.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=True)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise ConfigError(f"The checkpoint's chat template refused these messages: {one_line(error)}.") from None

    def encode(self, prompt: Prompt) -> list[int]:
        text = prompt if isinstance(prompt, str) else self._render(prompt)
        if len(text) > MAX_CHARACTERS:
            raise ConfigError(
                f"The prompt has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Shorten it."
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ConfigError(
                f"The prompt is not valid UTF-8 at character {error.start}. Convert it to UTF-8."
            ) from None
        ids = self._tokenizer.encode(text, add_special_tokens=isinstance(prompt, str))
        if not ids:
            raise ConfigError("The prompt is empty. Give some text.")
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def read_text(folder: Path, config: Mapping[str, Any]) -> Text | None:
    return Text(folder, config) if any((folder / name).exists() for name in TOKENIZER_FILES) else None


def required(text: Text | None) -> Text:
    if text is None:
        raise CheckpointError(
            "This checkpoint has no tokenizer, so it cannot read text. Add its tokenizer.json to its folder."
        )
    return text


class TextStream:
    """Turns tokens into text as they come. A token's text depends on its neighbours, and may be part of a character."""

    def __init__(self, decode: Callable[[Sequence[int]], str], before: Sequence[int]) -> None:
        self._decode, self._ids = decode, list(before[-4:])
        self._shown = len(self._ids)

    def add(self, token: int | None) -> str:
        """The text that is now complete. None ends the stream."""
        self._ids += [] if token is None else [token]
        old, new = self._decode(self._ids[: self._shown]), self._decode(self._ids)
        if token is not None and (len(new) <= len(old) or new.endswith("\ufffd")):
            return ""
        del self._ids[: self._shown]
        self._shown = len(self._ids)
        return new[len(old) :]
