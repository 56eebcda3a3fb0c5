"""beside_mpi4py.py SCRATCH [ROUNDS]: runs rows.py on nearwire and each MPI. Start it with `run`."""

import os
import statistics
import sys
from pathlib import Path

from compare import collect, print_markdown, ratios
from programs import C, launchers

OURS = "nearwire"


def commands(scratch: str) -> dict[str, str]:
    peers, python = Path(os.environ["PEERS"]), Path(sys.executable)
    program = f"{python} {Path(__file__).with_name('rows.py')}"
    found = {OURS: f"{python.with_name(OURS)} run -n 2 --pin core -- {program} {OURS} {scratch}"}
    for name, (launcher, _) in launchers(net=False).items():
        # mpi4py's wheel needs Open MPI 5, or MPICH's ABI.
        if name not in (C, "ompi4"):
            libraries = peers / (name if (peers / name).exists() else "ompi5") / "lib"
            found[name] = f"env LD_LIBRARY_PATH={libraries} {launcher} {program} mpi4py {scratch}"
    return found


def main() -> None:
    programs = commands(sys.argv[1])
    peers = [name for name in programs if name != OURS]
    for table in collect(list(programs.items()), int(sys.argv[2]) if sys.argv[2:] else 3):
        against = ratios(table, list(table.rows), OURS, peers)
        lines = [
            [row, *(f"{times[name]:.0f}" for name in programs), f"{against[row]:.2f}"]
            for row, times in table.rows.items()
        ]
        print(f"\n## A floor of {table.floor:.0f} ns")
        print_markdown(["row, in ns", *programs, "against the best"], lines)
        mean, worst = statistics.geometric_mean(against.values()), min(against.values())
        print(f"\ngeometric mean {mean:.2f}, worst {worst:.2f}")


if __name__ == "__main__":
    main()
