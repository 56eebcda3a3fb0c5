import pickle
import resource
import struct
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from jobs import job

import nearwire


def sample():
    grid = np.arange(300_000.0).reshape(500, 600)
    odd = np.arange(20_001).astype("u1")
    return {"odd": odd, "c": grid, "f": grid.T, "strided": grid[:, ::2], "small": np.arange(3)}


@job(3, nodes=(1, 2))
def test_objects_from_several_senders_arrive_whole(ep):
    if ep.rank > 0:
        ep.send_pickled(0, ep.rank, sample())
        ep.start_send_pickled(0, ep.rank, sample()).wait()
        return
    for _ in range(4):
        arrays, status = ep.recv_pickled(status=True)
        assert status.source == status.tag
        for name, expected in sample().items():
            assert np.array_equal(arrays[name], expected)
            assert arrays[name].flags.writeable and arrays[name].flags.aligned


def test_objects_of_any_length_arrive(ep):
    for length in 0, 4000, 5000, 1 << 20:
        ep.send_pickled(0, 0, "x" * length)
        assert ep.recv_pickled() == "x" * length


def test_large_arrays_are_not_copied_into_the_pickle(ep):
    large = np.ones(1 << 20)
    tracemalloc.start()
    ep.send_pickled(0, 0, [large, large.reshape(1024, -1).T])
    arrays = ep.recv_pickled()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [array.sum() for array in arrays] == [1 << 20] * 2 and peak < 100_000


@pytest.mark.parametrize(
    "message",
    [
        b"",
        b"no pickle",
        b"\0nwpkl5\x01",
        *(
            b"\0nwpkl5\x01" + struct.pack("2Q", *it)
            for it in [(0, 0), (1 << 62, 0), (1, 2**64 - 1)]
        ),
    ],
)
def test_bytes_that_do_not_decode_name_their_sender_and_tag(ep, message):
    for receive in ep.recv_pickled, lambda: ep.start_recv_pickled().wait():
        ep.send(0, 42, message)
        with pytest.raises(nearwire.Undecodable, match="from rank 0 with tag 42") as caught:
            receive()
        assert pickle.loads(pickle.dumps(caught.value)).status.tag == 42


def test_an_object_that_cannot_be_pickled_sends_nothing(ep):
    with pytest.raises(TypeError, match="cannot pickle"):
        ep.send_pickled(0, 0, [np.ones(1 << 16), ep])
    ep.send_pickled(0, 0, 1)
    assert ep.recv_pickled(status=True) == (1, nearwire.Status(0, 0, len(pickle.dumps(1, 5))))


@job(3)
def test_the_collectives_on_objects(ep):
    own = [ep.rank, np.full(5000 * ep.rank, ep.rank)]
    everyone = [(rank, 5000 * rank * rank) for rank in range(3)]
    assert [(rank, it.sum()) for rank, it in ep.allgather_pickled(own)] == everyone
    assert ep.broadcast_pickled(2, own)[1].sum() == 20_000
    assert ep.gather_pickled(1, ep.rank) == ([0, 1, 2] if ep.rank == 1 else None)
    assert ep.scatter_pickled(1, "abc" if ep.rank == 1 else None) == "abc"[ep.rank]
    with pytest.raises(nearwire.Invalid):
        ep.scatter_pickled(0, "too many")


def test_one_pickle_knows_nothing_of_the_last_and_keeps_nothing_alive(ep):
    shared = {1}
    alive = weakref.ref(shared)
    for step in range(3):
        shared.add(step)
        ep.send_pickled(0, 0, [shared, shared])
        first, second = ep.recv_pickled()
        assert first is second and first == shared
    del shared
    assert alive() is None
    mixed = [bytearray(b"a" * 100_000), b"b" * 100_000, list(range(50_000))]
    ep.send_pickled(0, 0, mixed)
    assert ep.recv_pickled() == mixed


class Slow:
    """Lets other threads run while it is pickled, and becomes its array."""

    def __init__(self, array):
        self.array = array

    def __reduce__(self):
        time.sleep(0.0001)
        return np.asarray, (self.array,)


@job(2, nodes=(1, 2))
def test_threads_send_objects_with_large_arrays_and_receive_them_by_wildcard(ep):
    def work(tag):
        ep.send_pickled(1, tag, [np.full(20_000, tag), Slow(np.full(3000, -tag))])

    def serve(_):
        (first, second), status = ep.recv_pickled(status=True)
        assert (first == status.tag).all() and (second == -status.tag).all()
        return status.tag

    with ThreadPoolExecutor(4) as pool:
        tags = list(pool.map([work, serve][ep.rank], range(100)))
    assert ep.rank == 0 or sorted(tags) == list(range(100))


INTERRUPTIONS = []


def revive():
    if INTERRUPTIONS:
        raise INTERRUPTIONS.pop()
    return "revived"


class Fragile:
    def __reduce__(self):
        return revive, ()


def test_a_request_whose_unpickling_is_interrupted_keeps_its_message(ep):
    ep.send_pickled(0, 0, [np.ones(5000), Fragile()])
    request = ep.start_recv_pickled()
    INTERRUPTIONS.append(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        request.wait()
    array, word = request.wait()
    assert (array.sum(), word) == (5000, "revived") and request.wait()[0] is array


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


@job(2, nodes=(1, 2))
def test_the_collectives_take_no_memory_for_large_arrays_but_their_results(ep):
    own, kept = np.full(8 << 20, ep.rank + 1), []
    calls = [
        (lambda: ep.broadcast_pickled(0, own), [0, 1]),
        (lambda: ep.scatter_pickled(0, [own, own]), [1, 1]),
        (lambda: ep.gather_pickled(0, own), [2, 0]),
        (lambda: ep.allgather_pickled(own), [2, 2]),
    ]
    for call, results in calls:
        before = peak_memory()
        kept.append(call())
        assert peak_memory() - before < (results[ep.rank] + 0.5) * own.nbytes


@job(6, nodes=(1, 3, 6))
def test_objects_in_many_pieces_pass_through_relays_whole(ep):
    def pieces(rank, length):
        return [np.arange(length * nth + rank) for nth in range(rank % 3 + 1)] + [str(rank)]

    def check(got, ranks, length):
        for arrays, rank in zip(got, ranks, strict=True):
            pairs = zip(arrays, pieces(rank, length), strict=True)
            assert all(np.array_equal(*pair) for pair in pairs)

    for length in 1, 2500, 50_001:
        own, everyone = pieces(ep.rank, length), [pieces(rank, length) for rank in range(6)]
        check([ep.broadcast_pickled(5, own)], [5], length)
        check([ep.scatter_pickled(2, everyone)], [ep.rank], length)
        check(ep.gather_pickled(1, own) or everyone, range(6), length)
        check(gathered := ep.allgather_pickled(own), range(6), length)
        assert not np.shares_memory(gathered[ep.rank][-2], own[-2])
