"""Waits beside threads and signals."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from jobs import job

import nearwire


def test_a_waiting_thread_lets_another_use_the_endpoint(ep):
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(ep.recv_pickled)
        time.sleep(0.05)
        ep.send_pickled(0, 0, "late")
        assert waiting.result() == "late"


def test_a_wait_that_nobody_can_end_is_an_error(ep):
    with pytest.raises(nearwire.Deadlock):
        ep.recv_pickled()


def test_close_ends_the_calls_of_other_threads(ep):
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(ep.probe) for _ in range(3)]
        time.sleep(0.05)
        ep.close()
        assert all(isinstance(call.exception(), nearwire.Closed) for call in calls)
    with pytest.raises(nearwire.Closed):
        ep.send(0, 0, b"")


@job(2, nodes=(1, 2))
def test_threads_exchange_and_reduce_at_once(ep):
    def work(group):
        for step in range(100):
            size = 1 + 30_000 * (step % 10 == 0)
            data, peer = np.full(size, step), 1 - group.rank
            group.send_recv(peer, 0, data + ep.rank, peer, 0, data)
            group.allreduce(data)
            assert (data == 2 * step + 1).all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [ep.duplicate() for _ in range(4)]))


@job(2, NEARWIRE_LOAN_POOL="1048576")
def test_ctrl_c_interrupts_every_kind_of_wait(ep):
    if ep.rank == 1:
        _held = ep.recv_view(0, 9)
        ep.recv(0, 1, bytearray())
        return ep.send_pickled(0, 0, "after")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    request = ep.start_recv_pickled(1, 0)
    ep.send_loan(1, 9, ep.loan(100_000))
    for wait in [
        lambda: ep.recv(1, 0, bytearray(100)),
        lambda: ep.ssend(1, 2, b""),
        lambda: ep.loan(100_000),
        lambda: nearwire.wait_any([request]),
        request.wait,
        ep.probe,
        ep.barrier,
    ]:
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            wait()
    ep.send(1, 1, b"")
    assert request.wait() == "after"


@job(2)
def test_a_signal_handler_can_use_and_close_the_endpoint(ep):
    if ep.rank == 1:
        ep.send_pickled(0, 0, ep.recv_pickled(0) + 1)
        with pytest.raises(nearwire.PeerClosed, match="rank 0 on"):
            ep.recv_pickled(0)
        return
    signal.signal(signal.SIGALRM, lambda *_: ep.send_pickled(1, 0, 1))
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    assert ep.recv_pickled(1) == 2
    signal.signal(signal.SIGALRM, lambda *_: ep.close())
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    with pytest.raises(nearwire.Closed):
        ep.recv_pickled(1)
