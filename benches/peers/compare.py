"""Runs nearwire and the MPIs in turn, and prints like-for-like figures. Start it with `run`."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from plot import draw
from samples import Sample, Table, measure, tables

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
OURS = "nearwire"
TRANSFERS = [
    *(f"latency_{size}" for size in (8, 256, 4096, 65536, 1 << 20)),
    "rate_8",
    *(f"stream_{size}" for size in (65536, 1 << 20)),
]
QUEUES = ["posted_4096", "early_4096"]
# What the plots need besides.
CURVES = [
    *(f"latency_{size}" for size in (32, 1024, 16384, 262144)),
    *(f"rate_{size}" for size in (32, 256, 1024)),
    *(f"stream_{size}" for size in (4096, 16384, 262144)),
]


def build(out: Path, compiler: str, *flags: str) -> Path:
    source = HERE / "mpi_bench.c"
    warnings = ["-Wall", "-Wextra", "-Werror"]
    subprocess.run([compiler, "-O2", *warnings, source, "-o", out, *flags], check=True)
    return out


def build_against(prefix: Path, out: Path) -> Path:
    libraries = [f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lmpi"]
    # MPICH's MPI_STATUSES_IGNORE looks to GCC like an array that is too short.
    return build(out, "cc", f"-isystem{prefix}/include", "--param=min-pagesize=0", *libraries)


def commands(scratch: Path, net: bool) -> dict[str, str]:
    """Each takes the list of rows as its last argument."""
    ours = f"{ROOT}/target/release/nearwire bench --tsv"
    ompi4 = "mpirun.openmpi -np 2 --bind-to core"
    bench4 = build(scratch / "ompi4", "mpicc.openmpi")
    if net:
        tcp = "--mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo"
        ofi = "--mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include 'tcp;ofi_rxm'"
        return {
            "ompi4-tcp": f"{ompi4} {tcp} {bench4}",
            "ompi4-ofi": f"{ompi4} {ofi} {bench4}",
            OURS: f"{ours} --transport fabric --only",
        }
    peers = Path(os.environ["PEERS"])
    ompi5 = f"{peers}/ompi5/bin/mpirun -np 2 --bind-to core"
    bench5 = build_against(peers / "ompi5", scratch / "ompi5")
    ucx = f"{ompi5} --mca pml ucx --mca opal_common_ucx_tls any --mca opal_common_ucx_devices any"
    mpich = build_against(peers / "mpich5", scratch / "mpich5")
    return {
        "ompi4": f"{ompi4} --mca pml ob1 --mca btl self,vader {bench4}",
        "ompi5": f"{ompi5} --mca pml ob1 --mca btl self,sm {bench5}",
        "ucx": f"{ucx} -x UCX_TLS=sm,self {bench5}",
        "ucx-tuned": f"{ucx} -x UCX_TLS=posix,self {bench5}",
        "mpich5": f"{peers}/mpich5/bin/mpiexec -np 2 -bind-to core {mpich}",
        OURS: f"{ours} --only",
    }


def collect(programs: dict[str, str], rows: list[str], rounds: int) -> list[Table]:
    samples: list[Sample] = []
    for done in range(1, 3 * rounds + 1):
        for name, command in programs.items():
            samples += measure(name, f"{command} {','.join(rows)}")
        if done >= rounds and (found := tables(samples)):
            return found
    sys.exit("too noisy: no placement was met by every program")


def show(table: Table, rows: list[str], names: list[str]) -> None:
    print(f"\nfloor {table.floor:.0f} ns\n")
    print(f"| row | unit | {' | '.join(names)} | against the best peer |")
    print("|---" * (3 + len(names)) + "|")
    for row in rows:
        values, unit = table.rows[row], table.units[row]
        speed = {name: 1 / value if unit == "ns" else value for name, value in values.items()}
        ratio = speed.pop(OURS) / max(speed.values())
        cells = " | ".join(f"{values[name]:.{0 if unit == 'ns' else 2}f}" for name in names)
        print(f"| {row} | {unit} | {cells} | {ratio:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/peers/run", description=__doc__)
    parser.add_argument("--net", action="store_true", help="over loopback TCP, with no plots")
    parser.add_argument("--rounds", type=int, default=3, help="how often each program runs")
    args = parser.parse_args()
    # The queue rows take minutes over Open MPI's libfabric path.
    shown = TRANSFERS if args.net else TRANSFERS + QUEUES
    with tempfile.TemporaryDirectory() as scratch:
        programs = commands(Path(scratch), args.net)
        found = collect(programs, shown if args.net else shown + CURVES, args.rounds)
    for table in found:
        show(table, shown, list(programs))
    if not args.net:
        draw(found[0], OURS, ROOT / "docs/performance.svg")


if __name__ == "__main__":
    main()
