import asyncio
import contextlib
import gc
import time

import numpy as np
import pytest
from jobs import Pause, job

import nearwire


@job(2, nodes=(1, 2))
def test_many_calls_are_in_flight_beside_a_collective(ep):
    async def call(tag):
        await ep.start_send_pickled(1, tag, tag)
        assert await ep.start_recv_pickled(1, tag) == -tag

    async def serve(tag):
        await ep.start_send_pickled(0, tag, -await ep.start_recv_pickled(0, tag))

    async def main():
        data, task = np.ones(1 << 20), [call, serve][ep.rank]
        await asyncio.gather(ep.start_allreduce(data), *map(task, range(1000)))
        assert (data == 2).all()

    for _ in range(2):
        asyncio.run(main())


@job(2, nodes=(1, 2))
def test_an_idle_loop_sleeps_and_is_woken_by_the_message(ep):
    async def main():
        before = time.process_time()
        delays = []
        for _ in range(9):
            ep.send_pickled(1, 0, "ready")
            sent = await ep.start_recv_pickled()
            delays.append(time.monotonic() - sent)
        assert time.process_time() - before < 0.2
        # Left to its timer, the loop would be 50 ms or more late for each.
        assert min(delays) < 0.03

    ep.barrier()
    if ep.rank == 0:
        return asyncio.run(main())
    for _ in range(9):
        ep.recv_pickled()
        time.sleep(0.12)
        ep.send_pickled(0, 0, time.monotonic())


def test_a_timeout_cancels_the_receive_and_a_blocking_send_wakes_the_next(ep):
    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(kept := ep.start_recv_pickled(), 0.01)
        asyncio.get_running_loop().call_later(0.01, ep.send_pickled, 0, 0, "next")
        assert await ep.start_recv_pickled() == "next"
        with pytest.raises(nearwire.Cancelled):
            await kept

    asyncio.run(main())


@job(2, nodes=(1, 2))
def test_timeouts_lose_no_message(ep):
    async def within_block(request, seconds):
        async with asyncio.timeout(seconds):
            return await request

    async def main():
        received = []
        while len(received) < 200:
            within = [asyncio.wait_for, within_block][len(received) % 2]
            with contextlib.suppress(TimeoutError):
                received.append((await within(ep.start_recv_pickled(1), 1e-5))[0])
        assert received == list(range(200))

    if ep.rank == 0:
        return asyncio.run(main())
    for step in range(200):
        time.sleep(0.001)
        ep.send_pickled(0, 0, (step, bytes(step % 3 * 200_000)))


def test_a_task_whose_receive_has_matched_is_cancelled_and_the_message_stays(ep):
    async def serve(received):
        while True:
            received.append(await ep.start_recv_pickled())

    async def main():
        task = asyncio.create_task(serve(received := []))
        await asyncio.sleep(0.01)
        ep.send_pickled(0, 0, "last")
        task.cancel()
        await asyncio.wait([task])
        received.append(ep.recv_pickled())
        assert task.cancelled() and received == ["last"]

    asyncio.run(main())


def test_close_ends_an_await(ep):
    async def main():
        asyncio.get_running_loop().call_later(0.01, ep.close)
        with pytest.raises(nearwire.Closed):
            await ep.start_recv_pickled()

    asyncio.run(main())


def test_no_way_of_giving_up_on_a_receive_loses_its_message(ep):
    async def cancel(task, times=1):
        for _ in range(3):
            await asyncio.sleep(0)
        ep.send_pickled(0, 0, "kept")
        for _ in range(times):
            task.cancel()
            await asyncio.sleep(0)
        await asyncio.wait([task])
        assert task.cancelled() and ep.recv_pickled() == "kept"

    async def main():
        for start in ep.start_recv_pickled, lambda: ep.start_recv(0, 0, bytearray(99)):
            await cancel(asyncio.ensure_future(start()))
            await cancel(asyncio.ensure_future(start()), times=2)
            # This task is cancelled before its first step, and never awaits the request.
            ep.send_pickled(0, 0, "early")
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(start(), 0)
            await asyncio.sleep(0)
            gc.collect()
            assert ep.recv_pickled() == "early"

    asyncio.run(main())


@job(2, nodes=(1, 2))
def test_a_timeout_does_not_wait_for_a_sender_that_is_away(ep):
    async def main():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01):
                await ep.start_recv(1, 0, into)
        pause.end()
        await ep.start_recv(1, 0, into)

    data, into, pause = np.arange(4e6)[::2], np.zeros(2_000_000), Pause(ep)
    if ep.rank == 1:
        ep.start_send(0, 0, data)
        ep.send(0, 1, b"")
        pause.wait()
        return ep.flush()
    ep.recv(1, 1, bytearray())
    asyncio.run(main())
    assert np.array_equal(into, data)


def test_a_task_whose_requests_are_always_ready_lets_others_run(ep):
    async def main():
        asyncio.get_running_loop().call_soon((ran := []).append, True)
        for _ in range(100):
            await ep.start_send(0, 0, b"")
        assert ran

    asyncio.run(main())


def test_every_task_that_awaits_one_request_sees_its_end(ep):
    async def main():
        request = ep.start_recv_pickled()
        tasks = [asyncio.ensure_future(request) for _ in range(3)]
        await asyncio.sleep(0.01)
        ep.send_pickled(0, 0, "shared")
        assert await asyncio.wait_for(asyncio.gather(*tasks), 5) == ["shared"] * 3

        request = ep.start_recv_pickled()
        cancelled, other = (asyncio.ensure_future(request) for _ in range(2))
        await asyncio.sleep(0.01)
        cancelled.cancel()
        with pytest.raises(nearwire.Cancelled):
            await asyncio.wait_for(other, 5)

    asyncio.run(main())


def test_a_send_whose_await_is_cancelled_can_be_awaited_again(ep):
    async def main():
        request = ep.start_ssend(0, 0, b"x")
        for seconds in 0, 0.01:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(request, seconds)
        assert ep.recv(0, 0, bytearray(1)).nbytes == 1 and await request is None

    asyncio.run(main())


def test_the_programs_task_factory_stays_in_use(ep):
    def factory(loop, coroutine, **options):
        made.append(coroutine.__name__)
        return asyncio.Task(coroutine, loop=loop, **options)

    async def main():
        loop = asyncio.get_running_loop()
        loop.set_task_factory(factory)
        request = ep.start_recv_pickled()
        assert not asyncio.isfuture(request) and not asyncio.isfuture(request)
        await asyncio.create_task(asyncio.sleep(0))
        ep.send_pickled(0, 0, "x")
        assert await asyncio.ensure_future(request) == "x"
        assert loop.get_task_factory() is factory and made == ["sleep"]

    made = []
    asyncio.run(main())
