"""The `rlbuffers` command: its arguments, and how it ends."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from rlbuffers import __version__
from rlbuffers.cli.config import load_config
from rlbuffers.core.errors import ConfigError, RLBuffersError, WorkerError

_COMMANDS = {
    "train": "train a policy, then compare it with a random one on unseen instances",
    "plan": "print a rollout's layout, its memory, and how much of it is padding",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See '{self.prog} --help'.")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. The status is 2 for a bad argument or config, 1 for another failure, and 130 after Ctrl-C."""
    try:
        options = _parser().parse_args(arguments)
        config = load_config(options.config, options.set)
        # Imported this late so that --help and a mistake in the config do not wait for torch.
        importlib.import_module(f"rlbuffers.cli.{options.command}").run(config)
        sys.stdout.flush()
    except RLBuffersError as error:
        # A worker's error carries the traceback of the user's own code, which is worth its lines.
        message = str(error) if isinstance(error, WorkerError) else " ".join(str(error).splitlines())
        print(f"rlbuffers: {message}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        print("rlbuffers: interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit complains too
        return 141
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="rlbuffers", description="Schemas, shared buffers and samplers for reinforcement learning.")
    parser.add_argument("--version", action="version", version=f"rlbuffers {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        command.add_argument("config", nargs="?", metavar="CONFIG", help="a TOML file; by default, the routing task")
        command.add_argument(
            "--set",
            action="append",
            default=[],
            metavar="KEY=VALUE",
            help="override a key of the config, as in --set batch.B=32; may be repeated",
        )
    return parser
