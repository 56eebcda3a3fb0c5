"""Threads exchange pickled objects of many sizes through mpi4py, which uses matched probes."""

from concurrent.futures import ThreadPoolExecutor

from mpi4py import MPI

THREADS = 4
ROUNDS = 20
world = MPI.COMM_WORLD


def parcel(rank: int, thread: int, nth: int) -> dict[str, object]:
    return {"from": (rank, thread), "items": list(range(nth**4))}


def converse(thread: int) -> None:
    others = [rank for rank in range(world.size) if rank != world.rank]
    for nth in range(ROUNDS):
        mine = parcel(world.rank, thread, nth)
        sends = [world.isend(mine, dest=rank, tag=thread) for rank in others]
        for rank in others:
            assert world.recv(source=rank, tag=thread) == parcel(rank, thread, nth)
        MPI.Request.waitall(sends)


def main() -> None:
    assert MPI.Query_thread() == MPI.THREAD_MULTIPLE
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(converse, range(THREADS)))
    assert world.allgather({world.rank}) == [{rank} for rank in range(world.size)]
    if world.rank == 0:
        print("passed")


if __name__ == "__main__":
    main()
