import asyncio
import contextlib
import time

import numpy as np
import pytest
from jobs import job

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


def test_a_task_whose_receive_has_matched_gets_it_and_is_then_cancelled(ep):
    async def serve(received):
        while True:
            received.append(await ep.start_recv_pickled())

    async def main():
        task = asyncio.create_task(serve(received := []))
        await asyncio.sleep(0.01)
        ep.send_pickled(0, 0, "last")
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() and received == ["last"]

    asyncio.run(main())


def test_close_ends_an_await(ep):
    async def main():
        asyncio.get_running_loop().call_later(0.01, ep.close)
        with pytest.raises(nearwire.Closed):
            await ep.start_recv_pickled()

    asyncio.run(main())
