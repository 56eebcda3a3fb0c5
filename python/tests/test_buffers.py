import array
import ctypes
import mmap
import tracemalloc

import numpy as np
import pytest
from jobs import job

import nearwire


def random_view(rng, shape):
    """Zeros of `shape`, with axes in any order, stepped and reversed, and the array under them."""
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 2, -1, -3], len(shape))
    whole = np.zeros([shape[axis] * abs(steps[axis]) for axis in order], np.int32)
    stepped = whole[(*(slice(None, None, steps[axis]) for axis in order), ...)]
    return stepped.transpose(np.argsort(order)), whole


@job(2, nodes=(1, 2))
def test_any_view_arrives_in_any_other_and_nothing_else_is_written(ep):
    rng = np.random.default_rng(7)
    shapes = [tuple(rng.integers(1, 4, rng.integers(0, 7))) for _ in range(200)]
    for shape in [*shapes, (0, 3), (700, 300), (50, 60, 70)]:
        (source, _), (target, whole) = random_view(rng, shape), random_view(rng, shape)
        source[...] = rng.integers(1, 1 << 30, shape)
        wrap = memoryview if rng.random() < 0.3 else np.asarray
        if ep.rank == 0:
            ep.send(1, 5, wrap(source))
        else:
            assert ep.recv(0, 5, wrap(target)) == nearwire.Status(0, 5, source.nbytes)
            assert np.array_equal(target, source)
            assert np.count_nonzero(whole) == source.size


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytearray(16),
        lambda: array.array("d", [0, 0]),
        lambda: (ctypes.c_int32 * 4)(),
        lambda: mmap.mmap(-1, 16),
        lambda: np.zeros(2, "M8[s]"),
        lambda: np.zeros(1, [("Oh", "i8"), ("x", "f8")]).view(np.recarray),
    ],
)
def test_other_buffers_are_received_into_and_sent(ep, make):
    buffer, back = make(), bytearray(16)
    ep.send(0, 1, b"0123456789abcdef")
    ep.recv(0, 1, buffer)
    ep.send(0, 1, buffer)
    ep.recv(0, 1, back)
    assert back == b"0123456789abcdef"


def test_scalars_and_broadcast_views_are_sent(ep):
    ep.send(0, 0, np.float64(2.5))
    ep.send(0, 0, np.broadcast_to(np.arange(2.0), (2, 2)))
    assert [list(ep.recv_view(0, 0)) for _ in range(2)] == [[2.5], [0, 1, 0, 1]]


def test_a_strided_transfer_allocates_no_array(ep):
    source, target = np.ones((1000, 1000)), np.zeros((1000, 1000))
    tracemalloc.start()
    ep.send_recv(0, 0, source[:, ::2], 0, 0, target[:, 1::2])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert target.sum() == 500_000 and peak < 10_000
    assert not target[:, ::2].any()


@pytest.mark.parametrize(
    ("buffer", "error", "words"),
    [
        (b"12345678", BufferError, "read-only bytes"),
        (np.frombuffer(b"12345678"), BufferError, "read-only ndarray"),
        ([1.0], TypeError, "list has no buffer"),
        (np.array([None]), TypeError, "Python objects"),
        (memoryview(np.array([None])), TypeError, "Python objects"),
        (np.zeros(1, [("a", "O")]), TypeError, "Python objects"),
    ],
)
def test_an_unsuitable_buffer_is_refused_and_the_message_stays(ep, buffer, error, words):
    ep.send(0, 0, b"abcdefgh")
    for receive in ep.recv, ep.start_recv:
        with pytest.raises(error, match=words):
            receive(0, 0, buffer)
    assert ep.probe() == nearwire.Status(0, 0, 8)


def test_messages_of_the_wrong_length_are_errors_with_their_status(ep):
    ep.send(0, 3, b"abcdefghi")
    for receive in lambda: ep.recv(0, 3, np.zeros(2)), lambda: ep.recv_view(0, 3):
        with pytest.raises(nearwire.ItemSize):
            receive()
    with pytest.raises(nearwire.Truncated) as caught:
        ep.recv(0, 3, start := bytearray(4))
    assert (start, caught.value.status.nbytes) == (b"abcd", 9)


def test_bad_ranks_tags_and_overlaps_are_value_errors(ep):
    for dest, tag in (1, 0), (-1, 0), (0, -1), (0, 1 << 64):
        with pytest.raises(ValueError, match="out of range"):
            ep.send(dest, tag, b"")
    both = np.zeros(3)
    with pytest.raises(ValueError, match="overlap"):
        ep.send_recv(0, 0, both[:2], 0, 0, both[1:])


def test_wildcards_masks_and_claims_choose_their_messages(ep):
    for tag in 0x101, (1 << 64) - 1, 0x202:
        ep.send(0, tag, b"x")
    assert ep.try_probe(0, 7) is None and ep.try_claim(0, 7) is None
    claim = ep.claim(nearwire.ANY_SOURCE, nearwire.ANY_TAG)
    assert ep.recv(None, nearwire.Tags(0x200, 0xF00), bytearray(1)).tag == 0x202
    assert ep.recv(None, None, bytearray(1)).tag == (1 << 64) - 1
    assert ep.recv(claim, None, bytearray(1)) == claim.status == nearwire.Status(0, 0x101, 1)


def test_strided_views_that_share_an_item_cannot_be_exchanged(ep):
    grid = np.arange(9.0).reshape(3, 3)
    for data, buffer in (grid[:, 0], grid[:, 0]), (grid[1], grid[:, 1]), (grid[0], grid[0, ::-1]):
        with pytest.raises(ValueError, match="overlap"):
            ep.send_recv(0, 0, data, 0, 0, buffer)
    ep.send_recv(0, 0, grid[:, 0], 0, 0, grid[:, 2])
    assert list(grid[:, 2]) == [0, 3, 6]


def test_a_view_of_some_fields_cannot_overwrite_the_others(ep):
    records = np.ones(2, np.dtype([("x", "i1"), ("y", "f8"), ("z", "i2")], align=True))
    ep.send(0, 0, bytes(records.nbytes))
    for some in records[["x", "z"]], records.view(np.recarray)[["x", "z"]][::-1]:
        with pytest.raises(BufferError, match="fields"):
            ep.recv(0, 0, some)
    ep.recv(0, 0, records[:])
    assert not records["y"].any()


def test_arrays_with_no_axes_no_items_or_foreign_bytes(ep):
    for data in np.array(2.5), np.zeros((3, 0))[::2], np.zeros(3, "V0"), np.arange(3, dtype=">i4"):
        ep.send(0, 0, data)
        assert ep.recv(0, 0, into := np.zeros_like(data)).nbytes == data.nbytes
        assert into.tobytes() == data.tobytes()
