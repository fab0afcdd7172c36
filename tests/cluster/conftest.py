"""A test that asks for `cluster` is passed to a driver process, which lives with Ray in a namespace with no way out."""

import json
import os
import sys
import tempfile
import time
from importlib.util import find_spec
from subprocess import PIPE

import pytest

from scripts.benchmarks import cluster_nodes

INSIDE = cluster_nodes.INSIDE in os.environ


class Driver:
    def __init__(self, root):
        self.root, self.process = root, None

    def run(self, test):
        if self.process is None:
            self.folder = tempfile.TemporaryDirectory(prefix="ray", dir="/tmp")  # a socket's path must be short
            command = [sys.executable, "-m", "tests.cluster.driver", self.folder.name]
            self.process = cluster_nodes.isolated(command, stdin=PIPE, stdout=PIPE, text=True, cwd=self.root)
        try:
            print(test, file=self.process.stdin, flush=True)
            passed, output = json.loads(self.process.stdout.readline() or '[false, "The driver has died."]')
        except BaseException:  # a timeout, say
            self.close()
            raise
        if not passed:
            self.close()  # the next test gets a cluster that this one has not damaged
            pytest.fail(output, pytrace=False)

    def close(self):
        if self.process is not None:
            self.process.kill()
            self.process.communicate()
            self.process = None
            for _ in range(50):  # the last of its processes may still be writing logs
                try:
                    return self.folder.cleanup()
                except OSError:
                    time.sleep(0.1)


@pytest.fixture(scope="package")
def cluster(request):
    """In the driver, the `Cluster`: a head with 4 CPUs, which this process has joined."""
    if INSIDE:
        yield sys.modules["__main__"].cluster
        return
    if reason := (cluster_nodes.obstacle() if find_spec("ray") else "ray is not installed"):
        (pytest.fail if os.environ.get("RLBUFFERS_CLUSTER_TESTS") == "required" else pytest.skip)(reason)
    yield (driver := Driver(request.config.rootpath))
    driver.close()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if INSIDE or "cluster" not in pyfuncitem.funcargs:
        return None
    pyfuncitem.funcargs["cluster"].run(pyfuncitem.nodeid)
    return True
