"""Runs the random programs of `programs.py`, each on an endpoint of its own, which it closes.

`NW_TEST_SEED` is the first seed, and `NW_TEST_PROGRAMS` how many are run. A seed fixes a program's
choices, but not when its messages arrive, so a failure may need several runs to show again.
"""

import asyncio
import contextlib
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from jobs import launch
from programs import Program, start_send
from reference import Message

import nearwire

FIRST = int(os.environ.get("NW_TEST_SEED", 1))
SEEDS = range(FIRST, FIRST + int(os.environ.get("NW_TEST_PROGRAMS", 120)))
SECONDS_EACH = 20


# Over TCP a program mostly waits, as its endpoints open and close, so several jobs share the seeds.
@pytest.mark.parametrize(("nodes", "jobs"), [(1, 1), (2, 3)], ids=["shared-memory", "tcp"])
def test_random_programs_agree_with_the_reference_matcher(nodes, jobs, tmp_path):
    def run_share(nth):
        done = launch(2, __file__, tmp_path, str(nth), str(jobs), nodes=nodes)
        assert (done.returncode, done.stdout) == (0, "." * len(SEEDS[nth::jobs])), done.stderr

    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(run_share, range(jobs)))


async def close_with_calls_pending(program):
    """Rank 1 must still get every send, though a thread drops the requests meanwhile."""
    message = program.new_message(0)
    requests = [start_send(program.ep, program.group, 1, message)]
    program.ep.send_pickled(1, 0, [*program.sent, message])
    (thread := threading.Timer(program.random.random() * 1e-3, requests.clear)).start()
    # Sends to self that nobody has received cannot be delivered.
    with contextlib.suppress(nearwire.Undelivered):
        program.ep.close()
    thread.join()
    for call in program.model.receives:
        with pytest.raises(nearwire.Closed):
            await (call.task or call.request)


async def let_the_peer_close(program):
    """Every message that the program has not taken must still be there, in order."""
    program.ep.send_pickled(1, 0, program.sent)
    program.give_up_all()
    program.receive_the_rest()
    # Over TCP this takes a fifth of a second, so only a few programs wait for it.
    if program.random.random() < 0.05:
        with pytest.raises(nearwire.PeerClosed):
            program.group.probe(1)


async def lead(program):
    await program.run()
    ending = program.random.choice([close_with_calls_pending, *[let_the_peer_close] * 3])
    program.log.append(ending.__name__)
    await ending(program)


def follow(ep, group):
    while isinstance(order := ep.recv_pickled(0, 0), Message):
        # A loan to a rank that has closed fails at once, where a request would keep the error.
        with contextlib.suppress(nearwire.PeerClosed):
            start_send(ep, group, 0, order)
    # The last order lists the messages that rank 0 has sent.
    for message in order:
        assert group.recv_pickled(0) == message.payload(), f"rank 1 did not get {message}"
    # Rank 0 finds out itself if a message that it wants does not come.
    with contextlib.suppress(nearwire.Undelivered):
        ep.close()


def hang(*_):
    raise SystemError(f"the program has not ended in {SECONDS_EACH} s")


def run(seed):
    signal.signal(signal.SIGALRM, hang)
    signal.alarm(SECONDS_EACH)
    with nearwire.Endpoint() as ep:
        program = Program(seed, ep, ep.duplicate())
        try:
            if ep.rank == 1:
                return follow(ep, program.group)
            asyncio.run(lead(program))
        except BaseException:
            print(*program.log, sep="\n", file=sys.stderr)
            raise
    print(".", end="")


if __name__ == "__main__":
    # A launcher serves only one endpoint, so the programs' endpoints meet in directories.
    with nearwire.Endpoint() as first:
        os.environ.update(NEARWIRE_RANK=str(first.rank), NEARWIRE_SIZE="2")
    for seed in SEEDS[int(sys.argv[2]) :: int(sys.argv[3])]:
        os.makedirs(meeting := f"{sys.argv[1]}/{seed}", exist_ok=True)
        os.environ["NEARWIRE_RENDEZVOUS"] = meeting
        try:
            run(seed)
        except BaseException as error:
            error.add_note(f"To run this program again: NW_TEST_SEED={seed} NW_TEST_PROGRAMS=1")
            raise
