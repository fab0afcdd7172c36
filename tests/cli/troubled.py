"""CartPole, with trouble on request. It is apart from the tests so that a worker imports little."""

import os
import resource
import signal
import time
from pathlib import Path

import gymnasium


class Troubled(gymnasium.Wrapper):
    """At its n-th step, it takes the file `trouble-n` from the working directory, and does what that says."""

    def __init__(self, copyable=True):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.age, self.ticks = 0, None if copyable else (tick for tick in ())

    def step(self, action):
        self.age += 1
        try:
            orders = Path(f"trouble-{self.age}").rename(f"taken-{self.age}").read_text()
        except FileNotFoundError:
            orders = ""
        for order in orders.split():
            obey(order)
        return super().step(action)


def obey(order):
    if order.startswith("SIG"):
        os.kill(os.getpid(), getattr(signal, order))
    elif order == "hang":
        time.sleep(1000)
    elif order == "wait":
        Path("waiting").touch()
        while Path("waiting").exists():
            time.sleep(0.005)
    elif order == "raise":
        raise ZeroDivisionError
    else:  # a write then fails part way, as on a full disk
        unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
        full = Path("run/progress.csv").stat().st_size + 20
        resource.setrlimit(resource.RLIMIT_FSIZE, ({"full": full, "room": unlimited}[order], unlimited))
