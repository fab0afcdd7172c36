"""A Ray cluster on one machine, each node in namespaces of its own, for the benchmark and the tests.

A Ray head asks cloud metadata addresses about its host, so it starts only where there is no route out. Each node
has its own process ids too: it cannot reach another's shared memory, and ending its first process ends it whole.
"""

from __future__ import annotations

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

INSIDE = "RLBUFFERS_ISOLATED"
HEAD, PORT = "10.77.0.1", 6379
_KEPT = ("PATH", "LANG", "LC_ALL", "LD_LIBRARY_PATH", "PYTHONPATH", "RLBUFFERS_NATIVE", "RLBUFFERS_MEMFD")
_UNSHARE = ["unshare", "--net", "--pid", "--mount", "--mount-proc", "--fork", "--kill-child"]
# A namespace's first process. It reaps orphans until its one child ends, and takes the others with it.
_INIT = """
import os, sys
child = os.spawnvp(os.P_NOWAIT, sys.argv[1], sys.argv[1:])
while (ended := os.wait())[0] != child: pass
sys.exit(os.waitstatus_to_exitcode(ended[1]))
"""
# Seconds are enough to tell a dead node here, where Ray's defaults allow for a busy network.
_HEALTH = {"initial_delay_ms": "0", "period_ms": "500", "timeout_ms": "10000", "failure_threshold": "4"}


def obstacle() -> str:
    """Why the namespaces cannot be made here, or nothing."""
    if missing := [tool for tool in ("unshare", "ip") if not shutil.which(tool, path=_path())]:
        return f"network namespaces need Linux with util-linux and iproute2, and {missing[0]} is missing"
    trial = isolated(["ip", "link", "add", "one", "type", "veth", "peer", "name", "other"], stderr=subprocess.PIPE)
    problem = trial.communicate()[1].decode().strip()
    return f"network namespaces cannot be made here: {problem}" if trial.returncode else ""


def isolated(command: Sequence[str], **options: Any) -> subprocess.Popen[Any]:
    """Start a command with no network and no proxy variables. Killing the result ends all that the command started."""
    environment = {name: os.environ[name] for name in _KEPT if name in os.environ} | {"PATH": _path(), INSIDE: "1"}
    user = ["--user", "--map-root-user"] if os.geteuid() else []
    return subprocess.Popen([*_UNSHARE, *user, sys.executable, "-Sc", _INIT, *command], env=environment, **options)


class Cluster:
    """A head in this process's namespace, which `isolated` must have made. Its files go in `folder`."""

    def __init__(self, cpus: int, folder: str) -> None:
        _check_isolation()
        _ip("link set lo up", f"address add {HEAD}/32 dev lo")
        os.environ.update(HOME=folder, RAY_TMPDIR=folder, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_AUTO_CONNECT="0")
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
        os.environ.update({f"RAY_health_check_{name}": value for name, value in _HEALTH.items()})
        os.environ.update(RAY_enable_worker_prestart="0", RAY_prestart_worker_first_driver="0")
        self.address, self._count = f"{HEAD}:{PORT}", 1
        options = ["--head", f"--port={PORT}", "--include-dashboard=false", '--resources={"head": 100}']
        started = subprocess.run(_ray_start(HEAD, cpus, *options), capture_output=True, text=True)
        if started.returncode:
            raise RuntimeError(f"The head did not start:\n{started.stdout}{started.stderr}")

    def add_node(self, cpus: int) -> Node:
        self._count += 1
        return Node(self._count, cpus)


class Node:
    """A further node, joined to the head by a veth pair. It has 100 of the resource "far"."""

    def __init__(self, number: int, cpus: int) -> None:
        self.address, self._link = f"10.77.0.{number}", f"node{number}"
        setup = f"ip link set lo up; ip address add {self.address} peer {HEAD} dev eth0; ip link set eth0 up"
        script = f'set -e; echo; read -r _; {setup}; "$@" >&2; echo; read -r _'
        start = _ray_start(self.address, cpus, f"--address={HEAD}:{PORT}", '--resources={"far": 100}')
        with tempfile.TemporaryFile("w+", dir=os.environ["HOME"]) as log:
            self._process: Any = subprocess.Popen(
                [*_UNSHARE, sys.executable, "-Sc", _INIT, "sh", "-c", script, "sh", *start],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
            )
            self._process.stdout.readline()
            _ip(
                f"link add {self._link} type veth peer name eth0 netns {self._process.pid}",
                f"address add {HEAD} peer {self.address} dev {self._link}",
                f"link set {self._link} up",
            )
            self._process.stdin.write(b"\n")
            if not self._process.stdout.readline():
                log.seek(0)
                raise RuntimeError(f"The node did not start:\n{log.read()}")
        self.pid: int = self._process.pid
        # The link outlives the node's processes, as a machine's does when Ray crashes on it.
        self._network = os.open(f"/proc/{self._process.pid}/ns/net", os.O_RDONLY)

    def traffic(self) -> tuple[int, int]:
        """The bytes that have crossed the link from this node, and to it, with every header."""
        lines = Path("/proc/self/net/dev").read_text().replace(":", " ").splitlines()
        (words,) = [words for words in map(str.split, lines) if words[0] == self._link]
        return int(words[1]), int(words[9])

    def kill(self) -> None:
        """End every process of the node at once, with no warning to any."""
        self._process.kill()
        self._process.wait()
        self._process.stdout.read()  # until the last of them has gone


def _ray_start(address: str, cpus: int, *options: str) -> list[str]:
    sizes = [f"--num-cpus={cpus}", "--num-gpus=0", f"--object-store-memory={256 << 20}"]
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--disable-usage-stats"]
    return [*command, f"--node-ip-address={address}", *sizes, *options]


def _check_isolation() -> None:
    links = subprocess.run(["ip", "-oneline", "link", "show", "up"], capture_output=True, text=True, check=True).stdout
    proxies = [name for name in os.environ if "proxy" in name.lower()]
    if not os.environ.get(INSIDE) or links or proxies:
        raise RuntimeError(f"Ray starts only in a new namespace from `isolated`, not on {socket.gethostname()} itself.")


def _ip(*commands: str) -> None:
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)


def _path() -> str:
    return os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])
