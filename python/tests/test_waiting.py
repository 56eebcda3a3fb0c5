"""Waits beside threads and signals."""

import _thread
import ctypes
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from jobs import Pause, job, once_waiting

import nearwire


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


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
        assert ep.recv_view(0, 3).all()
        return ep.send_pickled(0, 0, "after")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    request, long = ep.start_recv_pickled(1, 0), np.ones(1 << 20)
    ep.send_loan(1, 9, ep.loan(100_000))
    for wait in [
        lambda: ep.recv(1, 0, bytearray(100)),
        lambda: ep.ssend(1, 2, b""),
        lambda: ep.loan(100_000),
        lambda: nearwire.wait_any([request]),
        request.wait,
        lambda: nearwire.wait_all([request]),
        lambda: ep.send(1, 2, long),
        lambda: ep.send_recv(1, 2, b"", 1, 0, bytearray(100)),
        lambda: ep.recv_view(1, 0),
        ep.recv_pickled,
        ep.claim,
        ep.probe,
        lambda: (ep.start_send(1, 3, long), ep.flush()),
        ep.barrier,
    ]:
        with pytest.raises(KeyboardInterrupt), once_waiting(press_ctrl_c):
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


@pytest.mark.parametrize("is_loan", [False, True])
@pytest.mark.parametrize(
    "receive",
    [
        lambda ep: ep.recv(0, 1, np.zeros(4)),
        lambda ep: ep.recv(None, 1, np.zeros(8)[::-2]),
        lambda ep: ep.recv_view(0, 1),
        lambda ep: ep.recv_pickled(0, 1),
        lambda ep: ep.claim(0, 1),
        lambda ep: ep.send_recv(0, 2, b"", 0, 1, np.zeros(4)),
    ],
)
def test_a_message_that_comes_with_ctrl_c_stays_queued_in_order(ep, receive, is_loan):
    def send():
        for step in range(9):
            data = ep.loan(3)
            data[:] = step, 7, 8
            (ep.send_loan if is_loan else ep.send)(0, 1, data)
        assert ep.try_probe(0, 3) is None

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt), once_waiting(_thread.interrupt_main, send):
        receive(ep)
    assert [list(ep.recv_view(0, 1)) for _ in range(9)] == [[step, 7, 8] for step in range(9)]


@job(2, nodes=(1, 2))
def test_ctrl_c_in_the_middle_of_a_transfer_loses_nothing(ep):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    data, into = np.arange(4e6)[::2], np.zeros(2_000_000)
    for receive in [
        lambda: ep.recv(1, 0, into),
        lambda: ep.recv_view(1, 0),
        lambda: ep.send_recv(1, 1, data, 1, 0, into),
    ]:
        pause = Pause(ep)
        if ep.rank == 1:
            # The view is strided, so the receiver cannot fetch it while this rank is away.
            request = ep.start_send(0, 0, data)
            ep.send(0, 2, b"")
            pause.wait()
            request.wait()
            continue
        ep.recv(1, 2, bytearray())
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt), once_waiting(press_ctrl_c):
                receive()
        # It may have the message's head by now, but nothing may be written from here on.
        into[:] = 0
        pause.end()
        assert np.array_equal(ep.recv_view(1, 0), data) and not into.any()


@job(2)
def test_an_exchange_whose_send_is_interrupted_gives_back_what_it_has_received(ep):
    if ep.rank == 1:
        ep.send(0, 0, b"x")
        return ep.recv(0, 1, bytearray())
    signal.signal(signal.SIGINT, signal.default_int_handler)
    status, long = ep.probe(1, 0), np.ones(1 << 20)
    with pytest.raises(KeyboardInterrupt), once_waiting(press_ctrl_c):
        ep.send_recv(1, 0, long, 1, 0, bytearray(1))
    assert ep.try_probe(1, 0) == status
    ep.send(1, 1, b"")


def test_a_wait_is_a_deadlock_only_once_no_other_thread_is_left(ep):
    with once_waiting(lambda: time.sleep(0.05), lambda: ep.send(0, 1, b"x")):
        assert ep.send_recv(0, 0, b"", 0, 1, bytearray(1)).nbytes == 1
    with pytest.raises(nearwire.Deadlock):
        ep.probe(0, 1)


@job(2)
def test_a_thread_that_python_did_not_start_can_use_the_endpoint(ep):
    if ep.rank == 1:
        return ep.send_pickled(0, 0, ep.recv_pickled(0))

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def send(_):
        time.sleep(0.05)
        ep.send_pickled(1, 0, "foreign")

    libc, thread = ctypes.CDLL(None), ctypes.c_void_p()
    assert libc.pthread_create(ctypes.byref(thread), None, send, None) == 0
    assert ep.recv_pickled(1) == "foreign"
    libc.pthread_join(thread, None)
