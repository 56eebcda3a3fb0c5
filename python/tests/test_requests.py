import contextlib
import gc
import weakref

import numpy as np
import pytest
from jobs import job

import nearwire


def test_a_request_outlives_timeouts_and_then_keeps_its_result(ep):
    request = ep.start_recv(0, 1, buffer := bytearray(2))
    assert not request.test() and request.status is None
    with pytest.raises(TimeoutError):
        request.wait(0.01)
    with pytest.raises(BufferError):
        buffer.extend(b"cannot move")
    send = ep.start_ssend(0, 1, b"ab")
    assert request.wait() == request.wait() == request.status == nearwire.Status(0, 1, 2)
    assert send.wait() is None
    buffer.extend(b"c")
    assert buffer == b"abc" and request.test() and not request.cancel()


def test_a_cancelled_or_dropped_receive_takes_no_message(ep):
    cancelled, buffer = ep.start_recv(0, 1, bytearray(1)), np.zeros(1, "u1")
    alive = weakref.ref(buffer)
    ep.start_recv(0, 1, buffer)
    del buffer
    assert cancelled.cancel()
    with pytest.raises(nearwire.Cancelled):
        cancelled.wait()
    ep.progress()
    ep.send(0, 1, b"x")
    assert alive() is None and ep.try_probe() == nearwire.Status(0, 1, 1)


def test_a_failed_request_does_not_leak_the_frame_that_waited(ep):
    def fail():
        request = ep.start_recv(0, 0, buffer := np.zeros(1))
        request.cancel()
        with contextlib.suppress(nearwire.Cancelled):
            request.wait()
        return weakref.ref(buffer)

    alive = fail()
    gc.collect()
    assert alive() is None


def test_requests_that_are_kept_are_not_reused(ep):
    kept = {}
    for tag in range(3000):
        ep.start_send(0, tag, bytes(tag % 7))
        request = ep.start_recv(0, tag, bytearray(7))
        assert request.wait() == nearwire.Status(0, tag, tag % 7)
        if tag % 50 == 0:
            kept[tag] = request
    assert [request.wait().tag for request in kept.values()] == list(kept)


def test_wait_any_and_wait_all(ep):
    requests = [ep.start_recv_pickled(0, tag) for tag in range(3)]
    ep.send_pickled(0, 2, "c")
    assert nearwire.wait_any(requests) == 2
    for wait in nearwire.wait_any, nearwire.wait_all:
        with pytest.raises(TimeoutError):
            wait(requests[:2], 0.01)
    ep.send_pickled(0, 1, None)
    ep.send_pickled(0, 0, "a")
    assert nearwire.wait_all(requests) == ["a", None, "c"]


@job(2, nodes=(1, 2))
def test_a_dropped_send_keeps_its_array_until_it_is_delivered(ep):
    if ep.rank == 0:
        data = np.arange(2e6)
        alive = weakref.ref(data)
        ep.start_send(1, 0, data[::2])
        del data
        gc.collect()
        assert alive() is not None
        ep.send(1, 1, b"")
        ep.flush()
        assert alive() is None
    else:
        ep.recv(0, 1, bytearray())
        assert np.array_equal(ep.recv_view(0, 0), np.arange(2e6)[::2])


def test_dropped_receives_that_have_matched_leave_their_messages_in_order(ep):
    for step in range(9):
        ep.send_pickled(0, 0, step)
    buffer = bytearray(99)
    requests = [ep.start_recv(0, 0, buffer), *(ep.start_recv_pickled() for _ in range(4))]
    for nth in 2, 0, 4, 1, 3:
        requests[nth] = None
    buffer.clear()
    assert [ep.recv_pickled() for _ in range(9)] == list(range(9))


def test_wait_any_finishes_the_request_that_it_names(ep):
    ep.send(0, 0, b"x")
    assert nearwire.wait_any([ep.start_recv(0, 0, bytearray(1))]) == 0
    assert ep.try_probe() is None
    out = np.zeros(4)
    nearwire.wait_any([ep.start_allreduce(np.ones(2), out[::2])])
    assert list(out) == [1, 0, 1, 0]


def test_a_request_that_outlives_its_endpoint_lets_go_of_its_buffer(ep):
    request = ep.start_recv(0, 0, buffer := np.zeros(1))
    alive = weakref.ref(buffer)
    ep.close()
    del buffer, request
    assert alive() is None


def test_an_array_cannot_be_resized_under_a_request(ep):
    request = ep.start_recv(0, 0, array := np.zeros(1))
    with pytest.raises(ValueError, match="cannot resize"):
        array.resize(1000)
    assert request.cancel()
