"""beside_mpi4py.py SCRATCH [ROUNDS]: runs rows.py on nearwire and each MPI. Start it with `run`."""

import math
import os
import statistics
import sys
from pathlib import Path

from compare import collect, print_markdown, ratios
from programs import PLUGIN, C, launchers
from samples import Table, tables

OURS = "nearwire"


def commands(scratch: str) -> dict[str, str]:
    peers, python = Path(os.environ["PEERS"]), Path(sys.executable)
    program = f"{python} {Path(__file__).with_name('rows.py')}"
    found = {OURS: f"{python.with_name(OURS)} run -n 2 --pin core -- {program} {OURS} {scratch}"}
    for name, (launcher, _) in launchers(net=None).items():
        # mpi4py's wheel needs Open MPI 5, or MPICH's ABI.
        if name not in (C, PLUGIN, "ompi4"):
            libraries = peers / (name if (peers / name).exists() else "ompi5") / "lib"
            found[name] = f"env LD_LIBRARY_PATH={libraries} {launcher} {program} mpi4py {scratch}"
    return found


def show(table: Table, peers: list[str]) -> None:
    against = ratios(table, list(table.rows), OURS, peers)
    lines = [
        [
            row,
            *(f"{table.rows[row].get(name, math.nan):.0f}" for name in (OURS, *peers)),
            f"{ratio:.2f}",
        ]
        for row, ratio in against.items()
    ]
    if table.floor is None:
        print("\n## Rows that met no floor in common, and so compare only roughly")
    else:
        print(f"\n## A floor of {table.floor:.0f} ns")
    print_markdown(["row, in ns", OURS, *peers, "against the best"], lines)
    mean, worst = statistics.geometric_mean(against.values()), min(against.values())
    print(f"\n{len(against)} rows: geometric mean {mean:.2f}, worst {worst:.2f}")


def main() -> None:
    programs = commands(sys.argv[1])
    samples, is_whole = collect(list(programs.items()), int(sys.argv[2]) if sys.argv[2:] else 3)
    if not is_whole:
        sys.exit("not every program has run to its end")
    for table in tables(samples):
        show(table, [name for name in programs if name != OURS])


if __name__ == "__main__":
    main()
