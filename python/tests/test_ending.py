"""How a rank leaves the job: beside other threads, and at the end of the program."""

import threading
import weakref

import numpy as np
import pytest
from jobs import Pause, job, launch, once_waiting

import nearwire


@job(2, nodes=(1, 2))
def test_a_send_that_is_dropped_during_close_keeps_its_array_until_it_is_delivered(ep):
    pause, count = Pause(ep), 1 << 22
    if ep.rank == 1:
        pause.wait()
        assert np.array_equal(ep.recv_view(0, 0, "u1"), np.full(count, 7))
        return
    requests = [ep.start_send(1, 0, data := np.full(count, 7, "u1"))]
    alive, seen = weakref.ref(data), []
    del data
    with once_waiting(requests.clear, lambda: seen.append(alive() is not None), pause.end):
        ep.close()
    assert seen == [True] and alive() is None


@job(2, nodes=(1, 2))
def test_a_second_close_returns_only_once_the_first_has_delivered(ep):
    def close_too():
        threading.Timer(0.05, lambda: (events.append("receiving"), pause.end())).start()
        ep.close()
        events.append("closed")

    pause, events = Pause(ep), []
    if ep.rank == 1:
        pause.wait()
        assert ep.recv_view(0, 0).all()
        return
    ep.start_send(1, 0, np.ones(1 << 20))
    with once_waiting(close_too):
        ep.close()
    assert events == ["receiving", "closed"]


WATCHED = """
import code, nearwire, sys
ep = nearwire.Endpoint()
ep.barrier()
if ep.rank == 0:
    try:
        ep.probe(1)
    except nearwire.Error as error:
        print(type(error).__name__)
    sys.exit()
"""
REPLACE_HOOK = "sys.excepthook = sys.__excepthook__\n"
CHAIN_HOOK = "sys.excepthook = lambda *details, hook=sys.excepthook: hook(*details)\n"
IN_A_CONSOLE = "code.InteractiveInterpreter().runsource('1 / 0')\n"
REPORTED = "try: 1 / 0\nexcept Exception: sys.excepthook(*sys.exc_info())\n"
REMEMBERED = """
try: 1 / 0
except Exception: sys.last_type, sys.last_value, sys.last_traceback = sys.exc_info()
"""


@pytest.mark.parametrize(
    "ending",
    [IN_A_CONSOLE, REPLACE_HOOK + IN_A_CONSOLE, CHAIN_HOOK + IN_A_CONSOLE, REPORTED, REMEMBERED],
    ids=["console", "replaced-hook", "chained-hook", "reported", "remembered"],
)
def test_a_rank_that_has_handled_an_exception_closes_at_exit(ending):
    done = launch(2, "-c", WATCHED + ending + "ep.progress()")
    assert (done.returncode, done.stdout) == (0, "PeerClosed\n"), done.stderr


@pytest.mark.parametrize(
    "before",
    [CHAIN_HOOK, REPLACE_HOOK + IN_A_CONSOLE, "sys.ps1 = 'left by a console'\n"],
    ids=["chained-hook", "replaced-hook", "prompt"],
)
def test_a_rank_that_an_exception_ends_has_failed(before):
    done = launch(2, "-c", WATCHED + before + "1 / 0")
    assert (done.returncode, done.stdout) == (1, "PeerFailed\n"), done.stderr


def test_exit_handlers_can_use_the_endpoint_whenever_they_were_registered():
    program = """
import atexit

def report(when):
    if ranks := ep.gather_pickled(0, ep.rank):
        print(when, ranks)

def say_goodbye():
    if ep.rank == 1:
        ep.start_send(0, 0, bytes(1 << 22))
        return
    print(ep.recv_view(1, 0).nbytes)
    try:
        ep.probe(1)
    except nearwire.PeerClosed:
        print("closed")

atexit.register(say_goodbye)
import nearwire
atexit.register(report, "before")
ep = nearwire.Endpoint()
atexit.register(report, "after")
"""
    done = launch(2, "-c", program)
    assert done.stdout == "after [0, 1]\nbefore [0, 1]\n4194304\nclosed\n", done.stderr


def test_requests_that_outlive_their_endpoint_let_go_of_their_buffers_one_by_one():
    with nearwire.Endpoint() as ep:
        buffers = [np.zeros(1), np.zeros(1)]
        requests = [ep.start_recv(0, 0, buffer) for buffer in buffers]
    alive = weakref.ref(buffers.pop())
    requests.pop()
    assert alive() is None
