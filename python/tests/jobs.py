"""Runs a test's body as the ranks of a real job."""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest

COMMAND = str(Path(sys.executable).with_name("nearwire"))
RANK = Path(__file__).with_name("rank.py")
DEADLINE = 60
BODIES = {}


def run(*command, **environment):
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"} | environment
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=DEADLINE
    )


def launch(ranks, *program, nodes=1, **environment):
    """A rank that fails does not end the job, so the others must notice by themselves."""
    options = ["-n", str(ranks), "--keep-going", *(["--nodes", str(nodes)] * (nodes > 1))]
    return run(COMMAND, "run", *options, "--", sys.executable, *program, **environment)


def job(ranks, *, nodes=(1,), **environment):
    """Makes a test of a function of an endpoint, with one job for each number of `nodes`."""

    def decorate(body):
        BODIES[body.__name__] = body

        @pytest.mark.parametrize("count", nodes, ids=lambda count: f"{count}-nodes")
        def test(count):
            names = body.__module__, body.__name__
            done = launch(ranks, RANK, *names, nodes=count, **environment)
            assert (done.returncode, done.stdout) == (0, "." * ranks), done.stderr

        return test

    return decorate


@contextlib.contextmanager
def once_waiting(*actions):
    """Runs `actions` on another thread, as soon as a call in the block has released the GIL."""

    def act():
        with gate:
            for action in actions:
                action()

    interval, gate, thread = sys.getswitchinterval(), threading.Lock(), threading.Thread(target=act)
    sys.setswitchinterval(DEADLINE)
    with gate:
        thread.start()
    try:
        yield
    finally:
        thread.join()
        sys.setswitchinterval(interval)


class Pause:
    """Keeps one rank out of nearwire until another ends the pause. Making it is a collective."""

    def __init__(self, ep):
        self.path = ep.broadcast_pickled(0, tempfile.mkdtemp() if ep.rank == 0 else None)

    def wait(self):
        while os.path.exists(self.path):
            time.sleep(0.001)

    def end(self):
        os.rmdir(self.path)
