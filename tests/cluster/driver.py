"""Starts a head in its namespace, and runs each test whose name it reads."""

import contextlib
import io
import json
import os
import sys

import pytest

from rlbuffers.cluster.joining import Session
from scripts.benchmarks.cluster_nodes import Cluster

if __name__ == "__main__":
    names, results = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    cluster = Cluster(4, sys.argv[1])
    Session()
    for name in names:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            status = pytest.main(
                [name.strip(), "-q", "-s", "-p", "no:cacheprovider", "-p", "no:timeout", "--disable-warnings"]
            )
        print(json.dumps([status == 0, output.getvalue()]), file=results, flush=True)
