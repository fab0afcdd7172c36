"""The command as a process: what it imports, what a terminal shows, and how it ends."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest

import rlbuffers as rb
from tests.cli.commands import COMMAND, CONFIGS, run, sets

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs process groups and terminals")


@pytest.mark.parametrize(
    ("arguments", "status", "expected"),
    [(["--help"], 0, "plan"), (["--version"], 0, rb.__version__), (["train", "--set", "batch.T=0"], 2, "batch.T")],
)
def test_help_and_mistakes_do_not_wait_for_torch(arguments, status, expected):
    result = run(*arguments, PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == status and expected in result.stdout + result.stderr
    assert "rlbuffers.cli.config" in imported and "torch" not in imported


def test_a_users_own_module_trains_outside_the_checkout_on_the_twins(tmp_path):
    (tmp_path / "mine.py").write_text("import gymnasium\ndef make(name): return gymnasium.make(name)\n")
    (tmp_path / "mine.toml").write_text('[env]\nid = "mine:make"\nkwargs.name = "CartPole-v1"\ncost = "[bold]fall"')
    short = sets("learner.steps=1", "learner.eval_episodes=2", "batch.B=2", "sampler.workers=1")
    # PYTHONSAFEPATH leaves the working directory off the path, as the installed script does.
    result = run("train", "mine.toml", *short, cwd=tmp_path, RLBUFFERS_NATIVE="0", PYTHONSAFEPATH="1")
    assert (result.returncode, result.stderr) == (0, "")
    assert "NumPy twins in use" in result.stdout and "RLBUFFERS_NATIVE=0" in result.stdout
    assert "mean [bold]fall" in result.stdout and "\x1b" not in result.stdout


@posix
def test_a_terminal_gets_a_bar_and_ctrl_c_ends_every_process():
    ours, theirs = os.openpty()
    endless = sets("learner.steps=1e12", "batch.B=2", "sampler.kind=gpu", "sampler.device=cpu", "sampler.workers=2")
    process = subprocess.Popen(
        [*COMMAND, "train", CONFIGS / "cartpole.toml", *endless],
        stdout=theirs,
        stderr=subprocess.PIPE,
        env={**os.environ, "TERM": "xterm", "COLUMNS": "120", "PYTHONIOENCODING": "utf-8"},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    )
    os.close(theirs)
    try:
        shown = b""
        while b"mean return" not in shown:
            chunk = os.read(ours, 4096)
            assert chunk, shown
            shown += chunk
        workers = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(OSError):  # how Linux says that the other end has closed
            while chunk := os.read(ours, 4096):
                shown += chunk
        errors = process.communicate()[1]
    finally:
        process.kill()
        os.close(ours)
    assert (process.returncode, errors) == (130, b"rlbuffers: interrupted.\n")
    assert "━".encode() in shown and b"steps/s" in shown
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l"), "the cursor stayed hidden"
    assert len(workers) >= 2
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in psutil.wait_procs(workers, timeout=2)[1])
