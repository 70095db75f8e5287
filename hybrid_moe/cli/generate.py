"""Continue or answer a prompt, and print the text as it is made.

The prompt is any piped text, then --prompt-file, then --prompt, with a blank line between them.
"""

import argparse
import logging
from typing import TYPE_CHECKING, Any

from hybrid_moe.cli import files, stdin
from hybrid_moe.cli.answering import Printer, add_generation_options, generation_options, open_session, system_messages
from hybrid_moe.cli.arguments import add_settings, is_follower_rank, settings
from hybrid_moe.errors import ConfigError
from hybrid_moe.options import MAX_PROMPT_CHARACTERS

if TYPE_CHECKING:
    from hybrid_moe.engine.session import Session

log = logging.getLogger(__name__)

_CHARACTERS_TO_READ = MAX_PROMPT_CHARACTERS + 1  # so that a longer text is refused, and never cut
_PATIENCE_SECONDS = 1  # for a pipe that has stayed silent through the load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt", metavar="TEXT", help="the text to continue")
    parser.add_argument("--prompt-file", metavar="FILE", help="UTF-8 text; - waits for standard input, however slow")
    parser.add_argument("--chat", action="store_true", help="send the prompt as a user's message, in the chat template")
    parser.add_argument("--system", metavar="TEXT", help="a system message; implies --chat")
    parser.add_argument(
        "--image", metavar="FILE", action="append", default=[], help="a picture before the prompt; implies --chat"
    )
    add_generation_options(parser)
    add_settings(parser)


def _stated_text(arguments: argparse.Namespace) -> str:
    """What the flags give, apart from standard input."""
    file_text = ""
    if arguments.prompt_file not in (None, "-"):
        file_text = files.read_text(arguments.prompt_file, _CHARACTERS_TO_READ)
        if not file_text.strip():
            raise ConfigError(f"{arguments.prompt_file} is empty. Give a file with the prompt in it.")
    return _joined(file_text, arguments.prompt or "")


def _joined(first: str, second: str) -> str:
    if first and second:
        return first.rstrip("\n") + "\n\n" + second
    return first or second


def _prompt(arguments: argparse.Namespace, text: str) -> str | list[dict[str, Any]]:
    chat_flags = arguments.system, arguments.thinking, arguments.chat_template
    if arguments.chat or arguments.image or any(flag is not None for flag in chat_flags):
        return [*system_messages(arguments), {"role": "user", "content": text}]
    return text


def _picture_part(session: "Session", name: str, data: bytes) -> dict[str, Any]:
    """A conversation would go on with a note in the picture's place, but here the user can mend it."""
    if session.vision is None:
        raise ConfigError(
            "This model cannot read pictures. Use Qwen3.5 or later, or Gemma 4, on one rank. A GGUF file of these also "
            "needs --mmproj."
        )
    picture = session.vision.encode(data)
    if isinstance(picture, str):
        raise ConfigError(f"Cannot show {name} to the model: {picture}. Give another picture.")
    return {"type": "image", "image": data}


def _late_piped_text() -> str:
    """A script may leave standard input open and never write to it, so this does not wait long."""
    if stdin.is_ready(_PATIENCE_SECONDS):
        return stdin.read(_CHARACTERS_TO_READ)
    log.warning("Standard input is open but has sent nothing, so it is left out. `--prompt-file -` waits for it")
    return ""


def run(arguments: argparse.Namespace) -> None:
    config = settings(arguments)
    options = generation_options(arguments, config)
    if is_follower_rank(config):  # the first rank reads the prompt
        text = "Hello"
        pipe_is_unread = False
    else:
        text = _stated_text(arguments)
        pipe_is_unread = stdin.is_piped()
        if arguments.prompt_file == "-" or (pipe_is_unread and (not text or stdin.is_ready(0))):
            text = _joined(stdin.read(_CHARACTERS_TO_READ), text)
            pipe_is_unread = False
    if not text:
        raise ConfigError('The prompt is missing or empty. Give --prompt "Hello", --prompt-file FILE, or pipe it in.')
    pictures = [(name, files.read_picture(name)) for name in arguments.image]
    from hybrid_moe.engine.generation import Generation

    session = open_session(arguments, config, first_prompt=_prompt(arguments, text))
    if pipe_is_unread:
        text = _joined(_late_piped_text(), text)
    prompt = _prompt(arguments, text)
    if pictures and isinstance(prompt, list):
        prompt[-1]["content"] = [*(_picture_part(session, *picture) for picture in pictures), {"text": text}]
    printer = Printer()
    generation = Generation(session, [prompt], options, printer.show, raw=True)
    generation.run(session)
    printer.end()
    generation.log_speed()
