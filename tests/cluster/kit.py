"""Environments and helpers for the cluster's tests. Workers import it, so it imports little."""

import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np

import rlbuffers as rb

SEGMENT_BYTES = 1448  # of data in a TCP segment, on a link whose MTU is 1500
GRAPH = rb.Graph(rb.Array((4,), "float32"), rb.Array((), "int64"), max_nodes=24, max_edges=64)
GRAPHS = {
    "observation": {"graph": GRAPH, "label": rb.Text(8)},
    "action": rb.Ragged((24,), "float32", pad=-1),
    "state": rb.Array((), "int64"),
    "env_info": {"score": rb.Maybe(rb.Array((), "float64"))},
}


class Growing:
    """Random graphs that depend on the actions, one for each node, in episodes of 2 to 8 steps."""

    def reset(self, seed=None):
        if seed is not None:
            self.rng, self.seed = np.random.default_rng(seed), seed
        self.left = self.rng.integers(2, 9)
        return self.observe(0), {}

    def step(self, action):
        assert len(action) == self.nodes
        self.left -= 1
        over, odd = not self.left, self.nodes % 2
        info = {"score": self.rng.random()} if over else {}
        return self.observe(action.sum()), float(action.mean()), over and odd, over and not odd, info

    def observe(self, shift):
        self.nodes, edges = self.rng.integers(1, 25), self.rng.integers(0, 65)
        graph = {
            "nodes": self.rng.random((self.nodes, 4), np.float32) + shift,
            "edges": self.rng.integers(9, size=edges),
            "links": self.rng.integers(self.nodes, size=(edges, 2)),
        }
        return {"graph": graph, "label": "x" * (edges % 9)}


class PerNode:
    """A policy that uses every input, and has as many weights as it is given."""

    def __init__(self, weights=(1,)):
        self.weights = np.array(weights, np.float32)

    def __call__(self, step):
        nodes = step.observation.graph.nodes
        extra = step.prev_action.values[:, :1] + (step.env_id + step.prev_reward + step.state)[:, None] / 64
        values = np.tanh(step.random(24) * self.weights[-1] + extra + nodes.values[..., 0])
        return rb.Decision(rb.Padded(values, nodes.length), {"size": nodes.length}, step.state + 1)


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def job(code, prefix=(), **options):
    """Start another program in this network namespace."""
    script = "import numpy as np, rlbuffers as rb\n" + textwrap.dedent(code)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*prefix, sys.executable, "-c", script], text=True, **pipes, **options)


def output_of(code, prefix=(), **options):
    running = job(code, prefix, **options)
    output, errors = running.communicate(timeout=120)
    assert running.returncode == 0, errors
    return output


def actor_of(worker):
    """The process id of a worker's actor. The worker's parent is the helper that the actor starts workers from."""
    import psutil

    return psutil.Process(worker).parent().ppid()


def bytes_sent_to(node):
    """The bytes that have crossed the link to a node, less those that TCP sent a second time.

    A veth pair queues packets for each core, so on a busy machine they overtake one another. TCP takes that for loss,
    and sends up to a tenth of a transfer again.
    """
    names, counts = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines() if line[:4] == "Tcp:")
    return node.traffic()[1] - SEGMENT_BYTES * int(counts[names.index("RetransSegs")])


def nothing_reserved():
    import ray

    return all(ray.available_resources().get(name, 0) == ray.cluster_resources()[name] for name in ("CPU", "head"))
