"""rows.py nearwire|mpi4py SCRATCH: times each row on two ranks, with the same loops for both.

It prints "row<TAB>ns<TAB>ns<TAB>floor" for each round. SCRATCH has `floor.so`. Each message's first
and last numbers are written and checked, and from 64 KiB on one in every cache line.
"""

import ctypes
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

SIZES = 8, 256, 4096, 1 << 16, 1 << 20, 1 << 24
EVERY_LINE = 1 << 16
ROUNDS, ROUND_SECONDS = 7, 0.008
TAG = 1

# A method, and the arguments to call it with.
Call = tuple[Callable[..., Any], tuple[Any, ...]]
# Does so many repeats, and returns how many messages or reductions that was.
Loop = Callable[[int], int]


class Nearwire:
    def __init__(self) -> None:
        import nearwire

        self.ep = ep = nearwire.Endpoint()
        self.rank, self.peer = ep.rank, 1 - ep.rank
        self.wait_all, self.barrier = nearwire.wait_all, ep.barrier
        self.broadcast = partial(ep.broadcast_pickled, 0)
        self.recv_pickled: Call = ep.recv_pickled, (self.peer, TAG)

    def call(self, name: str, data: object) -> Call:
        return getattr(self.ep, name), (self.peer, TAG, data)

    def allreduce(self, data: object, out: object) -> Call:
        return self.ep.allreduce, (data, out)


class Mpi4py:
    NAMES = dict(
        send="Send", recv="Recv", start_send="Isend", start_recv="Irecv", send_pickled="send"
    )

    def __init__(self) -> None:
        from mpi4py import MPI

        self.comm = comm = MPI.COMM_WORLD
        self.rank, self.peer = comm.rank, 1 - comm.rank
        self.wait_all, self.barrier, self.broadcast = MPI.Request.Waitall, comm.Barrier, comm.bcast
        self.recv_pickled: Call = comm.recv, (None, self.peer, TAG)

    def call(self, name: str, data: object) -> Call:
        return getattr(self.comm, self.NAMES[name]), (data, self.peer, TAG)

    def allreduce(self, data: object, out: object) -> Call:
        return self.comm.Allreduce, (data, out)


Library = Nearwire | Mpi4py


def payload(size: int) -> tuple[Any, Any, Any]:
    """An array, a quick way to its items, and a view of one in each line if it is long."""
    array = np.ones(size // 8)
    return array, array.data, array[::8] if size >= EVERY_LINE else None


def ping_pong(library: Library, size: int) -> Loop:
    (out, out_items, out_lines), (into, items, lines) = payload(size), payload(size)
    (send, what), (recv, where) = library.call("send", out), library.call("recv", into)
    turns = library.rank == 0, library.rank == 1

    def loop(repeats: int) -> int:
        for step in range(repeats):
            for is_sender in turns:
                if is_sender:
                    if out_lines is not None:
                        out_lines.fill(step)
                    out_items[0] = out_items[-1] = step
                    send(*what)
                else:
                    recv(*where)
                    assert items[0] == items[-1] == step
                    assert lines is None or lines.sum() == step * len(lines)
        return 2 * repeats

    return loop


def stream(library: Library, size: int) -> Loop:
    """Windows of up to 64 messages and 64 MiB, each with its own array, and then an answer."""
    window = 64 if size < EVERY_LINE else min(16, (64 << 20) // size)
    arrays, is_sender = np.ones((window, size // 8)), library.rank == 0
    marks = arrays[:, ::8] if size >= EVERY_LINE else arrays[:, :: max(size // 8 - 1, 1)]
    calls = [library.call("start_send" if is_sender else "start_recv", row) for row in arrays]
    start, arguments = calls[0][0], [call[1] for call in calls]
    answer, empty = library.call("recv" if is_sender else "send", np.zeros(0))

    def loop(repeats: int) -> int:
        for step in range(repeats):
            if is_sender:
                marks.fill(step)
            library.wait_all([start(*each) for each in arguments])
            assert is_sender or marks.sum() == step * marks.size
            answer(*empty)
        return window * repeats

    return loop


def allreduce(library: Library, size: int) -> Loop:
    (data, own, own_lines), (out, items, lines) = payload(size), payload(size)
    reduce, arguments = library.allreduce(data, out)

    def loop(repeats: int) -> int:
        for step in range(repeats):
            if own_lines is not None:
                own_lines.fill(step)
            own[0] = own[-1] = step
            reduce(*arguments)
            assert items[0] == items[-1] == 2 * step
            assert lines is None or lines.sum() == 2 * step * len(lines)
        return repeats

    return loop


def dictionary(library: Library) -> Loop:
    task = {"step": 0, "name": "relax", "weights": [0.25, 0.5, 0.25], "cell": (3, 4), "last": False}
    (send, what), (recv, where) = library.call("send_pickled", task), library.recv_pickled
    turns = library.rank == 0, library.rank == 1

    def loop(repeats: int) -> int:
        for step in range(repeats):
            for is_sender in turns:
                if is_sender:
                    task["step"] = step
                    send(*what)
                else:
                    assert recv(*where)["step"] == step
        return 2 * repeats

    return loop


def rows(library: Library) -> Iterator[tuple[str, Loop]]:
    for make in ping_pong, stream, allreduce:
        for size in SIZES:
            yield f"{make.__name__}_{size}", make(library, size)
    yield "dictionary", dictionary(library)


def floor_meter(library: Library, scratch: Path) -> Callable[[], float]:
    path = scratch / f"lines-{library.broadcast(os.getpid())}"
    if library.rank == 0:
        path.write_bytes(bytes(2 * 256 * 64))
    library.barrier()
    lines, floor_ns = np.memmap(path), ctypes.CDLL(f"{scratch}/floor.so").floor_ns
    floor_ns.restype = ctypes.c_double
    return lambda: float(floor_ns(ctypes.c_void_p(lines.ctypes.data), library.rank))


def main() -> None:
    library: Library = Nearwire() if sys.argv[1] == "nearwire" else Mpi4py()
    floor = floor_meter(library, Path(sys.argv[2]))

    def timed(loop: Loop, repeats: int) -> tuple[float, int]:
        library.barrier()
        start, count = time.perf_counter(), loop(repeats)
        return time.perf_counter() - start, count

    for name, loop in rows(library):
        loop(repeats := 2)
        while library.broadcast(timed(loop, repeats)[0] < ROUND_SECONDS):
            repeats *= 2
        for _ in range(ROUNDS):
            before, (seconds, count), after = floor(), timed(loop, repeats), floor()
            if library.rank == 0 and max(before, after) < 1.25 * min(before, after):
                print(f"{name}\t{seconds / count * 1e9:.1f}\tns\t{(before + after) / 2:.1f}")


if __name__ == "__main__":
    main()
