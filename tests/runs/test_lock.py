"""A run's folder stays with one process for as long as that process wants it, and no longer."""

import multiprocessing
import shutil
import subprocess
import sys

import rlbuffers as rb


def others_are_refused(folder):
    script = "import sys, rlbuffers as rb; rb.RunLog(sys.argv[1], run_id=0, resume=True, tensorboard=False)"
    done = subprocess.run([sys.executable, "-c", script, str(folder)], capture_output=True, text=True)
    assert not done.returncode or "is training in" in done.stderr, done.stderr
    return bool(done.returncode)


def test_a_backup_leaves_the_run_locked(tmp_path):
    with rb.RunLog(tmp_path / "live", run_id=0, tensorboard=False):
        shutil.copytree(tmp_path / "live", tmp_path / "backup")
        assert others_are_refused(tmp_path / "live") and not others_are_refused(tmp_path / "backup")


def test_the_same_process_may_open_its_run_again(tmp_path):
    first = rb.RunLog(tmp_path, run_id=0, tensorboard=False)
    with rb.RunLog(tmp_path, run_id=0, resume=True, tensorboard=False):
        first.close()
        assert others_are_refused(tmp_path)
    assert not others_are_refused(tmp_path)


def test_a_forked_child_neither_keeps_nor_ends_the_lock(tmp_path):
    context = multiprocessing.get_context("fork")
    leave = context.Event()
    with rb.RunLog(tmp_path, run_id=0, tensorboard=False):
        (child := context.Process(target=leave.wait, args=(60,))).start()
        assert others_are_refused(tmp_path)
    try:
        assert not others_are_refused(tmp_path)
    finally:
        leave.set()
        child.join()
