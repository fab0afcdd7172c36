"""The `rlbuffers` command: its arguments, and how it ends."""

from __future__ import annotations

import argparse
import gc
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from rlbuffers import __version__
from rlbuffers.cli.config import load_config
from rlbuffers.cli.terminal import printable
from rlbuffers.core.checks import real_number
from rlbuffers.core.errors import ConfigError, RLBuffersError, WorkerError
from rlbuffers.workers.process import prepare_start


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See '{self.prog} --help'.")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. The status is 2 for a bad argument or config, 1 for another failure, and 130 after Ctrl-C."""
    try:
        options = _parser().parse_args(arguments)
        options.run(options)
        sys.stdout.flush()
    except RLBuffersError as error:
        # A worker's error carries the traceback of the user's own code, which is worth its lines.
        message = str(error) if isinstance(error, WorkerError) else " ".join(str(error).splitlines())
        print(f"rlbuffers: {printable(message)}", file=sys.stderr)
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

    def add(name: str, run: Callable[[argparse.Namespace], None], summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        command.set_defaults(run=run)
        return command

    train = add("train", _train, "train a policy, then compare it with a random one on unseen instances")
    _add_config(train)
    folder = train.add_mutually_exclusive_group()
    folder.add_argument("--out", metavar="RUN", help="a new folder for checkpoints and the log; by default, in runs/")
    folder.add_argument("--resume", metavar="RUN", help="continue the run in this folder from its newest checkpoint")

    _add_config(add("plan", _plan, "print a rollout's layout, its memory, and how much of it is padding"))

    tune = add("tune", _tune, "try the samplers on a config's environment and policy, and print the fastest settings")
    _add_config(tune)
    tune.add_argument("--seconds", type=float, default=2.0, metavar="S", help="for each trial; by default 2")

    collect = add("collect", _collect, "step a config's environment, and save the steps as a dataset")
    _add_config(collect)
    collect.add_argument(
        "--steps", type=_positive_count, required=True, metavar="N", help="how many, such as 5000 or 1e6"
    )
    collect.add_argument("--out", required=True, metavar="FOLDER", help="a new folder, or a dataset to replace")
    collect.add_argument("--format", choices=("replay", "minari"), default="replay", help="by default, a saved Replay")
    collect.add_argument("--policy", metavar="MODULE:CALLABLE", help="a policy(step); by default, a random one")

    inspect = add("inspect", _inspect, "describe a dataset or a saved buffer without loading it")
    formats = "D4RL, d3rlpy, Minari, imitation, LeRobot, robomimic, Isaac Lab or Diffusion Policy"
    inspect.add_argument("path", metavar="PATH", help=f"a {formats} dataset, or a saved buffer")

    report = add("report", _report, "compare runs on one HTML page that works offline")
    report.add_argument("folders", nargs="+", metavar="FOLDER", help="a run's folder, or any folder above runs")
    report.add_argument("--out", default="report.html", metavar="FILE", help="by default, report.html")
    report.add_argument(
        "--points", type=_positive_count, default=1000, metavar="N", help="the most rows a run; by default 1000"
    )
    return parser


def _add_config(command: argparse.ArgumentParser) -> None:
    command.add_argument("config", nargs="?", metavar="CONFIG", help="a TOML file; by default, the routing task")
    command.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a key of the config, as in --set batch.B=32; may be repeated",
    )


def _positive_count(text: str) -> int:
    try:
        if 1 <= float(text) < 2**53 and float(text).is_integer():
            return int(float(text))
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, got {text!r}")


# Each command is imported this late so that --help and a mistake in the config do not wait for torch.


def _train(options: argparse.Namespace) -> None:
    if options.resume is not None and options.config is not None:
        raise ConfigError("--resume takes the config from the run's checkpoint. Leave CONFIG out.")
    config = load_config(options.config, options.set) if options.resume is None else None
    if config is not None and config.sampler.kind == "cpu":  # whose workers run the policy
        # PPO's acts in NumPy on observations of fixed size, as those of Gymnasium's own environments are.
        acts_in_numpy = config.learner.algorithm == "ppo" and ":" not in config.env.id
        prepare_start(config.sampler.start_method, with_torch=not acts_in_numpy)
    _import_torch()
    from rlbuffers.cli import train

    if config is None:
        train.resume(options.resume, options.set)
    else:
        train.run(config, options.out)


def _import_torch() -> None:
    """Its objects last as long as the process, so the garbage collector is kept from them, now and at the exit."""
    if "torch" not in sys.modules:
        gc.disable()
        importlib.import_module("torch")
        gc.freeze()
        gc.enable()


def _plan(options: argparse.Namespace) -> None:
    config = load_config(options.config, options.set)
    from rlbuffers.cli import plan

    plan.run(config)


def _tune(options: argparse.Namespace) -> None:
    config, seconds = load_config(options.config, options.set), real_number("--seconds", options.seconds, 0, 3600)
    from rlbuffers.cli import tune

    tune.run(config, seconds)


def _collect(options: argparse.Namespace) -> None:
    config = load_config(options.config, options.set)
    from rlbuffers.cli import collect

    collect.run(config, options.steps, options.out, options.format, options.policy)


def _inspect(options: argparse.Namespace) -> None:
    from rlbuffers.cli import inspect

    inspect.run(options.path)


def _report(options: argparse.Namespace) -> None:
    from rlbuffers.cli import report

    report.run(options.folders, options.out, options.points)
