"""The `crag` command, and the only code that prints.

A subcommand is a module with `add_arguments(parser)` and `run(args)`, whose docstring is its help. It imports anything
heavy inside `run`, so that `--help` is instant.
"""

import argparse
import os
import sys
from collections.abc import Sequence

from llama_index_crag.cli import ask, calibrate, chat, download, eval, generate, label, report, terminal
from llama_index_crag.errors import CragError

COMMANDS = {
    "ask": ask,
    "calibrate": calibrate,
    "chat": chat,
    "download": download,
    "generate": generate,
    "label": label,
    "eval": eval,
    "report": report,
}


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        terminal.show(f"crag {version('llama-index-crag')}")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="crag", description="Corrective RAG: grade what was retrieved, trim it, search a fallback, or refuse."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. Returns 0, its own status, 1 after an error or 130 after Ctrl-C; bad usage exits with 2."""
    args = build_parser().parse_args(argv)
    try:
        with terminal.logging_to_stderr():
            return int(args.run(args) or 0)
    except argparse.ArgumentError as error:
        terminal.note(f"crag: error: {error}")
        return 2
    except KeyboardInterrupt:
        terminal.note("Interrupted.")
        return 130
    except BrokenPipeError:
        # The reader left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        if os.environ.get("CRAG_DEBUG"):
            raise
        terminal.note(f"crag: error: {_cause(error)}")
        return 1


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"Cannot use {error.filename}: {error.strerror}. Check the path."
    if isinstance(error, CragError | OSError | ValueError):
        return str(error)
    return f"{type(error).__name__}: {error} (set CRAG_DEBUG=1 for a traceback)"
