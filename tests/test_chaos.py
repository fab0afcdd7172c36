"""A short form of scripts/chaos finds nothing in the library, and does find what is broken on purpose."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks in /proc")

PROGRAM = """
import os, sys, rlbuffers as rb
from faults import rounds
from faults.__main__ import main
from rlbuffers.workers import process
from rlbuffers.envs import seeds
exec(sys.argv[1])
sys.exit(main(sys.argv[2:]))
"""


def chaos(arguments, sabotage=""):
    command, variables = [sys.executable, "-c", PROGRAM, sabotage, *arguments.split()], dict(os.environ)
    variables["PYTHONPATH"] = os.pathsep.join([str(ROOT / "scripts"), str(ROOT)])
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize("scenario", ["workers", "episodes", "tables", "updates", "savers"])
def test_faults_do_no_harm(scenario):
    status, printed = chaos(f"--faults 12 --scenarios {scenario}")
    assert status == 0, printed
    assert int(re.search(r"(\d+) faults from seed 0", printed)[1]) >= 12


@pytest.mark.parametrize(
    ("scenario", "sabotage", "finding"),
    [
        ("workers", "seeds.Seeds.fresh = lambda self, *_: self", "Wrong: a replaced environment has an old seed"),
        (
            "workers",
            "die = process.WorkerProcess.death; process.WorkerProcess.death = lambda *a: os.dup(2) and die(*a)",
            "Leak: left behind: {'descriptors'",
        ),
        ("workers", "rounds._ROUND_SECONDS = 2; process.WorkerProcess.kill_as_stuck = lambda *_: 0", "Hang: the round"),
        (
            "episodes",
            "from rlbuffers.sampling.episodes.assembler import Assembler; Assembler._forget = lambda *_: None",
            "Wrong: a fault changed the episodes",
        ),
        ("tables", "rb.Table._rebuild = rb.Replay._rebuild = lambda self: None", "Wrong: "),
        (
            "updates",
            "from rlbuffers.replay.storage.journal import Journal\n"
            "Journal.write = lambda j, keys, new: j._store.mover(j._part, [*new]).scatter(keys, [*new.values()], 0)",
            "Wrong: a row is part old and part new",
        ),
        (
            "savers",
            "import shutil; save = rb.Table.save\n"
            "rb.Table.save = rb.Replay.save = lambda t, folder: (shutil.rmtree(folder, True), save(t, folder))",
            "FormatError",
        ),
    ],
    ids=["old seeds", "leak", "hang", "kept rows", "no repair", "no journal", "save in place"],
)
def test_a_broken_library_is_caught(scenario, sabotage, finding):
    """It ends at the first finding. Only a few faults in a hundred strike where a repair is needed."""
    status, printed = chaos(f"--faults 600 --scenarios {scenario}", f"rounds._MOST_FINDINGS = 1\n{sabotage}")
    assert status == 1 and finding in printed, printed


@pytest.mark.slow
def test_a_soak_tells_flat_from_growing():
    status, printed = chaos("--soak 100")
    assert (status, printed.count("flat")) == (0, 2), printed
    hoard = "kept, get = [], rb.Rollout.next_observation\n"
    hoard += "rb.Rollout.next_observation = lambda self: kept.append(b'x' * 50_000) or get(self)"
    status, printed = chaos("--soak 100", hoard)
    assert (status, printed.count("GROWING")) == (1, 2), printed
