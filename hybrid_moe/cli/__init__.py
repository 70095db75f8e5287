"""The `hybrid-moe` command. Each command imports torch only once its arguments have been checked."""

import argparse
import importlib.metadata
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from hybrid_moe.cli import bench, chat, doctor, generate, plan, profile, quantize, serve, tune
from hybrid_moe.cli.arguments import respell
from hybrid_moe.errors import HybridMoeError, quoted, suggest
from hybrid_moe.logs import show_logs

_COMMANDS = {
    "generate": generate,
    "chat": chat,
    "serve": serve,
    "plan": plan,
    "profile": profile,
    "tune": tune,
    "quantize": quantize,
    "bench": bench,
    "doctor": doctor,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\nSee `{self.prog} --help`.\n")


def _interrupted(*_: object) -> NoReturn:
    """Exits at once: an exception could be swallowed by a compiler, or wait for a download."""
    os.write(2, b"\nInterrupted.\n")
    os._exit(130)


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="hybrid-moe", description="Run Mixture-of-Experts models on the GPU and the CPU at once.")
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        )
    arguments, unknown = parser.parse_known_args([respell(word) for word in words])
    if arguments.version:
        print(f"hybrid-moe {importlib.metadata.version('hybrid-moe')}")
        parser.exit()
    if arguments.command is None:
        parser.error(f"Give a command: {', '.join(_COMMANDS)}.")
    if unknown:
        command = commands.choices[arguments.command]
        flags = [flag for action in command._actions for flag in action.option_strings[:1]]
        word = unknown[0].partition("=")[0]
        command.error(
            f"Unknown flag {quoted(word)}. {suggest(word, flags)}"
            if word.startswith("-")
            else f"{quoted(unknown[0])} follows no flag. Put text in quotes, after its flag."
        )
    return arguments


def main(words: Sequence[str] | None = None) -> int:
    previous = signal.signal(signal.SIGINT, _interrupted)
    try:
        arguments = _parse(sys.argv[1:] if words is None else words)
        show_logs()
        return _COMMANDS[arguments.command].run(arguments) or 0
    except HybridMoeError as error:
        print(f"error: {error}", file=sys.stderr)
    except KeyboardInterrupt:  # from a command that had something to clean up
        print("\nInterrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OSError, MemoryError, UnicodeError) as error:
        print(f"error: {type(error).__name__}: {error}", file=sys.stderr)
    finally:
        signal.signal(signal.SIGINT, previous)
    return 1
