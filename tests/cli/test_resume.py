"""Runs that are stopped, killed or damaged, held against runs that were left alone."""

import contextlib
import csv
import hashlib
import json
import os
import pickle
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import rlbuffers as rb
from rlbuffers.cli.checkpoint import Checkpoint
from rlbuffers.cli.signing import key_path
from tests.cli.commands import COMMAND, CONFIGS, demonstrations, sets

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs signals, process groups and prlimit")

COMMON = ("env.id=tests.cli.troubled:Troubled", "batch.T=8", "batch.B=4", "learner.eval_episodes=2", "learner.hidden=8")
OWN = {
    "ppo": ("cartpole", "learner.steps=640", "learner.minibatch=16", "sampler.stagger=20"),
    "dqn": ("dqn", "learner.steps=640", "learner.updates=3", "learner.warmup=64", "learner.capacity=200"),
    "cloning": ("cloning", "learner.steps=640", "learner.updates=2", "learner.minibatch=16", "learner.dataset=data.h5"),
}


def start(algorithm, out, *more):
    name, *own = OWN[algorithm]
    if algorithm == "cloning":
        demonstrations("data.h5")
    if algorithm == "dqn":
        own.append("learner.target_every=7")
    return ["train", CONFIGS / f"{name}.toml", "--out", out, *sets(*COMMON, "sampler.kind=serial", *own, *more)]


def trouble(what, age):
    """Have the first environment to take its `age`-th step do `what`, once."""
    Path(f"trouble-{age}").write_text(what)


def checkpoints(run):
    return sorted(Path(run).glob("checkpoint-*"))


def log(run):
    with open(Path(run, "progress.csv"), newline="") as file:
        return list(csv.DictReader(file))


def column(run, name):
    return [float(row[f"Diagnostics/{name}"]) for row in log(run)]


def assert_same(run, other):
    def untimed(run):
        return [{k: v for k, v in row.items() if "Time" not in k and "Second" not in k} for row in log(run)]

    assert untimed(run) == untimed(other)
    ours, theirs = (torch.load(checkpoints(each)[-1] / "learner.pt", weights_only=True) for each in (run, other))
    assert ours["generator"] == theirs["generator"] and ours["steps"] == theirs["steps"]
    torch.testing.assert_close(ours["agent"], theirs["agent"], rtol=0, atol=0)
    torch.testing.assert_close(ours["optimizer"]["state"], theirs["optimizer"]["state"], rtol=0, atol=0)


@contextlib.contextmanager
def process(arguments):
    child = subprocess.Popen(
        [*COMMAND, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    )
    with child:
        try:
            yield child
        finally:
            child.kill()


def wait_until(condition, child):
    while not condition():
        assert child.poll() is None, child.communicate()
        time.sleep(0.001)


@pytest.fixture
def stopped(command):
    """A DQN run that SIGTERM stopped half way."""
    trouble("SIGTERM", 75)
    assert command(*start("dqn", "run"))[0] == 143
    return checkpoints("run")[-1]


@pytest.mark.parametrize("algorithm", OWN)
def test_a_run_that_is_stopped_twice_ends_as_one_that_is_not(command, algorithm):
    whole = command(*start(algorithm, "whole"))
    trouble("SIGTERM", 35), trouble("SIGINT", 101)
    status, out, err = command(*start(algorithm, "run"))
    assert (status, err) == (143, "rlbuffers: terminated.\n") and "Stopped at step 160" in out
    assert command("train", "--resume", "run")[::2] == (130, "rlbuffers: interrupted.\n")
    status, out, err = command("train", "--resume", "run")
    assert (status, err) == (0, "") and "from step 416" in out
    assert out.partition("unseen")[2] == whole[1].partition("unseen")[2] != ""
    assert_same("run", "whole")
    assert column("run", "Iteration") == list(range(20)) and column("run", "CumSteps") == list(range(32, 641, 32))
    assert (np.diff(column("run", "CumTime (s)")) >= 0).all()
    for part in ("environments", "policy", "learning"):
        assert all(float(row[f"Time/{part}"]) > 0 for row in log("run"))
    assert all(cell for row in log("run") for cell in row.values()) and log("run")[0]["ReturnAverage"] == "nan"
    assert [path.name for path in checkpoints("run")] == ["checkpoint-000000000416", "checkpoint-000000000640"]


def test_a_run_that_overlaps_resumes_exactly_and_keeps_overlapping_under_another_sampler(command):
    command(*start("ppo", "whole", "learner.overlap=true"))
    trouble("SIGTERM", 75)
    assert command(*start("ppo", "run", "learner.overlap=true"))[0] == 143
    assert command("train", "--resume", "run")[::2] == (0, "")
    assert_same("run", "whole")

    command(*start("ppo", "plain"))
    assert log("plain")[0]["lossAverage"] == log("whole")[0]["lossAverage"]  # the first rollout has no lag
    assert log("plain")[1]["lossAverage"] != log("whole")[1]["lossAverage"]
    command(*start("ppo", "workers", "sampler.kind=cpu", "sampler.workers=1", "sampler.start_method=fork"))
    command("train", "--resume", "workers", *sets("sampler.kind=serial", "learner.steps=672"))
    assert [Checkpoint(checkpoints(run)[-1]).config["learner"]["overlap"] for run in ("plain", "workers")] == [0, 1]


def test_a_failure_in_the_rollout_ahead_is_shown_after_the_checkpoint_that_waited_for_it(command):
    trouble("raise", 12)
    workers = ("sampler.kind=cpu", "sampler.workers=1", "sampler.start_method=fork", "checkpoint.seconds=0")
    status, _, err = command(*start("ppo", "run", *workers))
    assert status == 1 and "in obey" in err and checkpoints("run")[-1].name.endswith("032")


def test_sigterm_to_every_process_of_a_job_loses_nothing(command):
    workers = ("sampler.kind=cpu", "sampler.workers=1")
    command(*start("dqn", "whole"))
    trouble("wait", 75)
    with process(start("dqn", "run", *workers, "checkpoint.grace=100")) as child:
        wait_until(Path("waiting").exists, child)
        status, _, err = command("train", "--resume", "run")
        assert status == 1 and f"Process {child.pid} is training in run" in err
        assert command(*start("dqn", "run"))[0] == 1
        family = psutil.Process(child.pid).children(recursive=True)
        for each in [*family, child]:  # as systemd and Slurm do
            each.terminate()
        Path("waiting").unlink()
        assert "Stopped at step 320" in child.communicate()[0] and child.returncode == 143
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(family, timeout=2)[1])
    assert command("train", "--resume", "run", *sets("sampler.kind=serial"))[::2] == (0, "")
    assert_same("run", "whole")


def test_a_kill_in_the_middle_of_a_save_leaves_the_earlier_checkpoint(command):
    command(*start("dqn", "whole"))
    with process(start("dqn", "run", "checkpoint.seconds=0")) as child:
        while True:
            wait_until(lambda: Path("run/.unfinished/learner.pt").exists() and len(log("run")) > 3, child)
            child.send_signal(signal.SIGSTOP)
            os.waitpid(child.pid, os.WUNTRACED)
            if Path("run/.unfinished").exists():
                break
            child.send_signal(signal.SIGCONT)
    assert column("run", "CumSteps")[-1] >= int(checkpoints("run")[-1].name.partition("-")[2])
    assert command("train", "--resume", "run", *sets("checkpoint.seconds=60"))[::2] == (0, "")
    assert_same("run", "whole")
    assert not Path("run/.unfinished").exists()


def test_a_run_outlasts_a_full_disk_and_never_spoils_its_checkpoint(command):
    command(*start("dqn", "whole"))
    trouble("full", 35), trouble("room", 67), trouble("full", 131)
    with process(start("dqn", "run", "checkpoint.seconds=0")) as child:
        err = child.communicate()[1].splitlines()
    assert child.returncode == 1
    assert "step 128 is whole. Training goes on" in err[0] and err[-1].endswith("The one of step 512 is whole.")
    assert column("run", "CumSteps") == list(range(32, 513, 32))
    assert command("train", "--resume", "run")[::2] == (0, "")
    assert_same("run", "whole")


def test_after_a_crash_the_rows_since_the_checkpoint_are_not_repeated(command, stopped):
    command(*start("dqn", "whole"))
    trouble("raise", 140)
    with pytest.raises(ZeroDivisionError):
        command("train", "--resume", "run")
    assert checkpoints("run")[-1] == stopped and column("run", "CumSteps")[-1] == 544
    with open("run/progress.csv", "a") as file:
        file.write("17,0.5")
    assert command("train", "--resume", "run")[0] == 0
    assert_same("run", "whole")


def assert_cut(result, reason):
    status, _, err = result
    assert status == 0 and "episodes in progress were cut" in err and reason in err, err
    assert column("run", "CumSteps") == list(range(32, 641, 32))


def test_a_signal_does_not_wait_for_an_environment_that_hangs(command):
    trouble("SIGTERM hang", 75)
    status, out, _ = command(*start("dqn", "run", "checkpoint.grace=0.1", "learner.capacity=1000"))
    assert status == 143 and "Stopped at step 288" in out
    assert_cut(command("train", "--resume", "run"), "outlasted checkpoint.grace")
    replay = rb.load(checkpoints("run")[-1] / "replay", view=rb.Transitions(1))
    steps = replay.get(replay.keys())
    assert len(steps.reward) == 640
    assert len(np.unique(steps.observation[steps.first], axis=0)) == steps.first.sum(), "the seeds were used again"
    np.testing.assert_allclose(  # the cart moves by its speed, unless two episodes were joined
        steps.next_observation[:, 0], steps.observation[:, 0] + 0.02 * steps.observation[:, 1], atol=1e-6
    )


def test_a_signal_does_not_wait_for_a_long_update(command):
    trouble("SIGTERM", 8)
    status, out, err = command(*start("ppo", "run", "learner.epochs=1e9", "checkpoint.grace=0.5"))
    assert status == 143 and "Stopped at step 32" in out and "gradient steps are left out" in err


def test_environments_that_cannot_be_copied_are_cut(command):
    trouble("SIGTERM", 75)
    status, _, err = command(*start("dqn", "run", "env.kwargs.copyable=false"))
    assert status == 143 and err.count("will cut the episodes") == 1
    assert_cut(command("train", "--resume", "run"), "generator")


class Mark:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def replace_file(checkpoint, name, data):
    """With right checksums, as anyone could compute them."""
    (checkpoint / name).write_bytes(data)
    index = json.loads((checkpoint / "checkpoint.json").read_text())
    del index["sha256"]
    index["files"][name] = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    index["sha256"] = hashlib.sha256(json.dumps(index).encode()).hexdigest()
    (checkpoint / "checkpoint.json").write_text(json.dumps(index))


def test_a_pickle_that_the_users_key_did_not_sign_is_not_opened(command, stopped):
    replace_file(stopped, "sampler.pickle", pickle.dumps(Mark()))
    assert_cut(command("train", "--resume", "run"), "not signed by your key")
    assert not Path("unpickled").exists()


def test_weights_are_never_run_as_code(command, stopped):
    torch.save(Mark(), "marked.pt")
    replace_file(stopped, "learner.pt", Path("marked.pt").read_bytes())
    status, _, err = command("train", "--resume", "run")
    assert status == 1 and "learner.pt cannot be used" in err and not Path("unpickled").exists()


@pytest.mark.parametrize(("spoil", "reason"), [(Path.unlink, "not available"), (lambda key: key.chmod(0o644), "600")])
def test_without_a_private_key_the_rest_still_resumes(command, stopped, spoil, reason):
    assert key_path().stat().st_mode & 0o777 == 0o600
    spoil(key_path())
    assert_cut(command("train", "--resume", "run"), reason)


def test_any_damage_to_a_checkpoint_is_a_format_error(stopped):
    chance = random.Random(0)
    for path in sorted(path for path in stopped.rglob("*") if path.is_file() and path.stat().st_size):
        data = path.read_bytes()
        places = [chance.choice([at for at, byte in enumerate(data) if byte not in b" \n"]) for _ in range(6)]
        flipped = [data[:at] + bytes([data[at] ^ 1 << chance.randrange(5)]) + data[at + 1 :] for at in places]
        for damage in [None, b"", data[: len(data) // 2], b"[]", b"[" * 100_000, *flipped]:
            path.unlink() if damage is None else path.write_bytes(damage)
            with pytest.raises(rb.FormatError, match=stopped.name):
                Checkpoint(stopped).replay()
        path.write_bytes(data)
    assert len(Checkpoint(stopped).replay())


def test_a_damaged_checkpoint_changes_nothing_and_names_the_earlier_one(command, stopped):
    command(*start("dqn", "whole"))
    (stopped / "learner.pt").write_bytes(b"")
    rows = log("run")
    status, _, err = command("train", "--resume", "run")
    assert (
        status == 1
        and "learner.pt" in err
        and f"from checkpoint-000000000000 instead, remove {stopped.absolute()}" in err
    )
    assert log("run") == rows
    shutil.rmtree(stopped)
    assert command("train", "--resume", "run")[::2] == (0, "")
    assert_same("run", "whole")


def test_a_changed_log_is_not_continued(command, stopped):
    Path("run/progress.csv").write_text(Path("run/progress.csv").read_text().replace("nan", "NaN"))
    status, _, err = command("train", "--resume", "run")
    assert status == 1 and "progress.csv no longer begins" in err
    Path("run/progress.csv").unlink()
    assert "the log starts again" in command("train", "--resume", "run")[2]
    assert column("run", "CumSteps") == list(range(352, 641, 32))


def test_a_run_can_be_made_longer_but_not_different(command, stopped):
    for arguments, expected in [
        (["train", "--resume", "run", *sets("learner.hidden=9")], "learner.hidden cannot change"),
        (["train", "--resume", "run", *sets("env.kwargs.copyable=false")], "env.kwargs cannot change"),
        (["train", CONFIGS / "dqn.toml", "--resume", "run"], "--resume"),
        (["train", "--resume", "absent"], "absent is not a folder"),
        (["train", "--resume", stopped], "holds no checkpoint"),
        (start("dqn", "run"), "already holds a run"),
        (start("dqn", "."), "is not empty"),
        (start("dqn", "run/progress.csv"), "Cannot keep a run in"),
    ]:
        status, _, err = command(*arguments)
        assert status == 2 and expected in err, err
    assert command("train", "--resume", "run", *sets("learner.steps=704"))[0] == 0
    assert command("train", "--resume", "run")[0] == 0
    assert column("run", "CumSteps") == list(range(32, 705, 32))


def test_cloning_resumes_from_anywhere_but_only_on_the_same_data(command, monkeypatch, tmp_path):
    trouble("SIGTERM", 35)
    command(*start("cloning", tmp_path / "run"))
    monkeypatch.chdir(tmp_path)
    demonstrations("other.h5", seed=1)
    status, _, err = command("train", "--resume", "run", *sets("learner.dataset=other.h5"))
    assert status == 2 and "no longer holds the steps" in err
    assert command("train", "--resume", "run")[::2] == (0, "")


def test_restarts_are_reported_and_logged(command, caplog):
    trouble("SIGKILL", 35), trouble("hang", 70)
    patient = [f"sampler.{key}" for key in ("kind=gpu", "device=cpu", "workers=1", "on_failure=restart", "timeout=2")]
    status, out, _ = command(*start("dqn", "run", *patient))
    assert status == 0 and "Workers restarted: 2" in out and len(caplog.messages) == 2 and "SIGKILL" in caplog.text
    assert column("run", "CumRestarts")[3:5] == [0, 1] and len(log("run")) == 20


def test_a_serial_run_says_that_it_has_no_watchdog(command):
    status, _, err = command(*start("ppo", "run", "sampler.timeout=1", "learner.steps=1"))
    assert status == 0 and "no effect without workers" in err


def test_another_programs_checkpoints_are_left_alone(command):
    Path("run/checkpoint-0").mkdir(parents=True)
    assert command(*start("ppo", "run"))[0] == command("train", "--resume", "run")[0] == 2
    assert os.listdir("run") == ["checkpoint-0"]
