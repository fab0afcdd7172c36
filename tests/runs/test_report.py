"""`rlbuffers report` as a command. `test_page.py` looks at what it writes."""

import sys

import pytest

import rlbuffers as rb
from rlbuffers.cli.main import main

pytest.importorskip("plotly")


@pytest.fixture
def report(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for seed in range(2):
        with rb.RunLog("runs", {"seed": seed}, tensorboard=False) as log:
            log.write(score=seed)
    return lambda *arguments: (main(["report", *arguments]), *capsys.readouterr())


def test_it_replaces_only_its_own_page(report, tmp_path):
    for _ in range(2):
        status, out, err = report("runs", "--out", "new/page.html")
        assert (status, err) == (0, "") and out.startswith("new/page.html: 2 runs")
    before = (tmp_path / "runs/run_0/progress.csv").read_bytes()
    for out in ("runs/run_0/progress.csv", "runs"):
        status, _, err = report("runs", "--out", out)
        assert status == 2 and "left alone" in err
    assert (tmp_path / "runs/run_0/progress.csv").read_bytes() == before
    status, _, err = report("runs", "--out", "runs/run_0/params.json/page.html")
    assert status == 1 and "cannot be written" in err


def test_a_broken_run_fails_the_command_but_not_the_others(report, tmp_path):
    (tmp_path / "runs/run_1/progress.csv").write_text("1,2\n")
    status, out, err = report("runs")
    assert status == 1 and "1 run," in out and "run_1/progress.csv begins with numbers" in err and "1 of 2" in err
    assert "begins with numbers" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_run_that_has_only_begun_is_no_failure(report, tmp_path):
    (tmp_path / "runs/run_1/progress.csv").write_text("")
    status, _, err = report("runs")
    assert status == 0 and "no row of numbers" in err
    assert report("runs/run_1", "--out", "none.html")[0] == 1 and not (tmp_path / "none.html").exists()


def test_a_wrong_folder_is_named(report, tmp_path):
    (tmp_path / "empty\x1b[31m").mkdir()
    for folder, message in [("absent", "absent does not exist"), ("empty\x1b[31m", r"under empty\x1b[31m")]:
        status, _, err = report(folder)
        assert status == 2 and message in err


def test_a_missing_extra_is_named(report, monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "plotly"]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(sys, "path", [])
    status, _, err = report("runs")
    assert status == 1 and "rlbuffers[report]" in err
