"""A receive whose outcome the program never took has taken no message, and has changed no order."""

import _thread
import asyncio
import contextlib
import signal

import numpy as np
import pytest
from jobs import job, once_waiting

import nearwire


def send_all(ep, *words, tag=0):
    for word in words:
        ep.send_pickled(0, tag, word)


def queued(ep):
    """Receives every message that a probe can see."""
    return [ep.recv_pickled(claim) for claim in iter(ep.try_claim, None)]


@job(2, nodes=(1, 2))
def test_a_dropped_receive_leaves_its_message_behind_older_ones(ep):
    if ep.rank == 1:
        ep.send_pickled(0, 1, "first")
        return ep.send_pickled(0, 2, "second")
    ep.probe(1, 2)
    ep.start_recv_pickled(1, 2)
    assert queued(ep) == ["first", "second"]


def test_a_later_receive_gets_the_message_of_one_that_is_dropped(ep):
    dropped, later = ep.start_recv_pickled(), ep.start_recv_pickled()
    send_all(ep, "first", "second")
    del dropped
    assert [later.wait(), *queued(ep)] == ["first", "second"]


@pytest.mark.parametrize("count", [1, 1000])
def test_a_retry_into_the_same_buffer_gets_the_message_of_the_request_that_it_replaces(ep, count):
    into = np.zeros(count, int)
    request = ep.start_recv(0, 0, into)
    assert not request.test()
    for nth in (1, 2):
        ep.send(0, 0, np.full(count, nth))
    request = ep.start_recv(0, 0, into)
    request.wait()
    assert (into == 1).all()
    ep.recv(0, 0, into)
    assert (into == 2).all()


def test_a_new_receive_gets_its_queued_message_though_one_that_returns_goes_elsewhere(ep):
    first, second, into = np.zeros((3, 1), int)
    request, later = ep.start_recv(0, 5, first), ep.start_recv(0, 5, second)
    for tag in (5, 6):
        ep.send(0, tag, np.array([tag]))
    request = ep.start_recv(0, nearwire.ANY_TAG, into)
    nearwire.wait_all([request, later], 5)
    assert (second[0], into[0]) == (5, 6)


@job(2, nodes=(1, 2))
def test_long_receives_that_time_out_and_are_dropped_lose_nothing(ep):
    data = np.empty(2 << 20, int)
    for step in range(20):
        if ep.rank == 1:
            data[:] = step
            ep.send(0, 0, data)
            continue
        while True:
            with contextlib.suppress(TimeoutError):
                ep.start_recv(1, 0, data).wait(timeout=0.001)
                break
        assert (data == step).all()


@job(2, nodes=(1, 2))
def test_a_receive_that_is_dropped_half_way_leaves_its_whole_message(ep):
    data, into = np.arange(1, 8 << 20), np.zeros(8 << 20, int)
    if ep.rank == 1:
        return ep.send(0, 0, data)
    request = ep.start_recv(1, 0, into)
    while not into[0]:
        ep.progress()
    del request
    into[:] = 0
    assert np.array_equal(ep.recv_view(1, 0, int), data) and not into.any()


def test_a_wait_for_all_that_times_out_takes_no_message(ep):
    send_all(ep, "first", "second")
    with pytest.raises(TimeoutError):
        nearwire.wait_all([ep.start_recv_pickled(0, tag) for tag in (0, 1, 0)], 0.01)
    assert queued(ep) == ["first", "second"]


def test_a_wait_for_all_that_fails_takes_no_other_message(ep):
    send_all(ep, "first", "too long", "second")
    with pytest.raises(nearwire.Truncated):
        nearwire.wait_all(
            [ep.start_recv_pickled(), ep.start_recv(0, 0, bytearray(1)), ep.start_recv_pickled()]
        )
    assert queued(ep) == ["first", "second"]


@pytest.mark.parametrize(
    "wait",
    [
        nearwire.Request.wait,
        lambda request: nearwire.wait_any([request]),
        lambda request: nearwire.wait_all([request]),
    ],
    ids=["wait", "wait_any", "wait_all"],
)
def test_a_request_whose_message_comes_with_ctrl_c_has_not_taken_it(ep, wait):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    request = ep.start_recv_pickled()
    actions = _thread.interrupt_main, lambda: send_all(ep, "first", "second")
    with pytest.raises(KeyboardInterrupt), once_waiting(*actions):
        wait(request)
    assert request.status is None
    request = None
    assert queued(ep) == ["first", "second"]


def test_a_timeout_before_the_first_step_of_its_task_ends_the_receive(ep):
    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(kept := ep.start_recv_pickled(), 0)
        send_all(ep, "first", "second")
        assert queued(ep) == ["first", "second"]
        with pytest.raises(nearwire.Cancelled):
            kept.wait()

    asyncio.run(main())


async def receive(ep):
    return await ep.start_recv_pickled()


@pytest.mark.parametrize("turns", range(5))
@pytest.mark.parametrize("start", [receive, nearwire.Endpoint.start_recv_pickled])
@pytest.mark.parametrize("is_awaited", [False, True])
def test_a_receive_straight_after_a_cancel_gets_the_first_message(ep, start, turns, is_awaited):
    async def main():
        task = asyncio.ensure_future(start(ep))
        for _ in range(turns):
            await asyncio.sleep(0)
        send_all(ep, "first", "second")
        assert task.cancel()
        first = await receive(ep) if is_awaited else ep.recv_pickled()
        await asyncio.wait([task])
        assert task.cancelled() and [first, *queued(ep)] == ["first", "second"]

    asyncio.run(main())


def test_a_task_can_be_cancelled_at_every_turn_of_a_stream(ep):
    async def serve(received):
        while True:
            received.append(await ep.start_recv_pickled())

    async def main():
        for turns in range(8):
            task = asyncio.create_task(serve(received := []))
            await asyncio.sleep(0)
            send_all(ep, *range(200))
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel()
            assert received + queued(ep) == list(range(200))

    asyncio.run(main())


def test_a_task_gets_the_message_of_one_that_is_cancelled_as_both_are_due_to_resume(ep):
    async def main():
        for turns in range(3):
            cancelled, later = (asyncio.create_task(receive(ep)) for _ in range(2))
            await asyncio.sleep(0)
            send_all(ep, "first", "second")
            for _ in range(turns):
                await asyncio.sleep(0)
            taken = [] if cancelled.cancel() else [cancelled.result()]
            assert [*taken, await later, *queued(ep)] == ["first", "second"]

    asyncio.run(main())


@job(2, nodes=(1, 2))
def test_the_traceback_of_a_failed_await_does_not_keep_its_receive_posted(ep):
    async def main():
        # The failure of a peer leaves a receive from any source pending.
        task = asyncio.ensure_future(ep.start_recv_pickled())
        with pytest.raises(nearwire.PeerFailed) as _kept:
            await ep.start_recv_pickled()
        with pytest.raises(nearwire.PeerFailed) as _kept_too:
            await task
        send_all(ep, "first", "second")
        assert queued(ep) == ["first", "second"]

    ep.barrier()
    if ep.rank == 1:
        ep.recv(0, 1, bytearray())
        return ep.abort()
    ep.send(1, 1, b"")
    asyncio.run(main())
