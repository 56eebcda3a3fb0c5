"""Runs nearwire and the MPIs in turn, and prints like-for-like figures. Start it with `run`.

If it is interrupted, or a program fails, it prints what it has, and exits with 1.
"""

import argparse
import os
import statistics
import sys
import tempfile
from itertools import chain
from pathlib import Path

from plot import draw
from programs import NEARWIRE, PLUGIN, ROOT, RUST, C, build, launchers
from samples import Sample, Table, lacking, measure, placements, tables

OURS = [RUST, C, PLUGIN]
EXTRA_ROUNDS = 1
# In a mean no row counts for more, so that one great win cannot hide the rest.
LARGEST_RATIO = 4
TRANSFERS = [
    *(f"latency_{size}" for size in (8, 256, 4096, 65536, 1 << 20)),
    "rate_8",
    *(f"stream_{size}" for size in (65536, 1 << 20)),
]
QUEUES = ["posted_4096", "early_4096"]
IRREGULAR = (
    *("jitter", "farm", "waitany", "testsome", "sweep", "cold", "overlap", "indexed", "buffered"),
    *("bulk", "alltoallv", "allgatherv", "iallreduce", "neighbor", "maxloc", "inplace", "reduce"),
    "split",
)
# Open MPI 4 crashes on `probe_ping` through the tcp provider.
ALL_BUT_PROBE_PING = (
    "posted_ping_8,any_ping_8,sync_ping_8,reply_1000,exchange_8,exchange_1000,exchange_20000,"
    "exchange_400000,halo_512,halo_32768,persistent_512,column_8000,face_262144,oneway_8,"
    "oneway_600,mixed_16384,wildcard_1000,idle_test_1,idle_probe_0,self_64,barrier_0,allreduce_8,"
    "allreduce_8000,allreduce_2000000,bcast_100000,allgather_4000,alltoall_250000"
)
# What the plots need besides.
CURVES = [
    *(f"latency_{size}" for size in (32, 1024, 16384, 262144)),
    *(f"rate_{size}" for size in (32, 256, 1024)),
    *(f"stream_{size}" for size in (4096, 16384, 262144)),
]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benches/peers/run", description=__doc__)
    add = parser.add_argument
    add("--set", choices=["transfers", "patterns", "irregular"], help="only this set of rows")
    add("--scale", type=float, metavar="X", help="multiply the sizes by X, but the transfers'")
    add("--shared", action="store_true", help="on shared handles, and with MPI_THREAD_MULTIPLE")
    add(
        "--net",
        nargs="?",
        const="none",
        choices=["none", "tcp", "psm3"],
        help="through this provider of Intel's libfabric; with none, "
        "nearwire takes plain TCP and the peers the tcp provider",
    )
    add("--peers", metavar="NAMES", help="only these peers, separated by commas")
    add("--rounds", type=int, default=2, help="how often each program runs")
    add(
        "--no-plot",
        action="store_true",
        help="skip the plot and the sizes that only it needs; "
        "a --set but transfers, --shared, --net and --peers do so too",
    )
    args = parser.parse_args()
    if args.rounds < 1 or not (args.scale is None or args.scale > 0):
        parser.error("--rounds and --scale must be above 0")
    if args.net:
        libraries = f"{os.environ['PEERS']}/intel/lib"
        os.environ.update(LD_LIBRARY_PATH=libraries, FI_PROVIDER_PATH=libraries)
        os.environ["FI_PROVIDER"] = "psm3" if args.net == "psm3" else "tcp"
        os.environ["NEARWIRE_PROVIDER"] = args.net
    known = [name for name in launchers(args.net) if name not in OURS]
    has_curves = args.set in (None, "transfers") and not (args.shared or args.net or args.peers)
    args.no_plot |= not has_curves
    args.peers = args.peers.split(",") if args.peers else known
    if not set(args.peers) <= set(known):
        parser.error(f"the peers are {','.join(known)}")
    return args


def commands(args: argparse.Namespace, scratch: Path) -> list[tuple[str, str]]:
    """Each column's name with a command, once for each set of rows."""
    bench = f"{NEARWIRE} bench --tsv" + " --shared" * args.shared
    bench += " --transport fabric" * bool(args.net)
    # Each set is a C source, its argument, and the arguments of `nearwire bench`.
    sets = []
    if args.set in (None, "transfers"):
        # The queue rows take minutes over Open MPI's libfabric path.
        rows = ",".join(TRANSFERS + QUEUES * (not args.net) + CURVES * (not args.no_plot))
        sets.append(("mpi_bench.c", rows, f"--only {rows}"))
    if args.set in (None, "patterns"):
        sets.append(("patterns.c", "", f"--patterns --scale {args.scale or 1}"))
    # Between nodes it has to be asked for.
    if args.set == "irregular" or not (args.set or args.net):
        sets.append(("irregular.c", "", f"--irregular --scale {args.scale or 1}"))
    os.environ["PATTERNS_SCALE"] = str(args.scale or 1)
    os.environ.pop("PATTERNS_SHARED", None)
    if args.shared:
        os.environ["PATTERNS_SHARED"] = "1"

    found = []
    for source, argument, options in sets:
        found.append((RUST, f"{bench} {options}"))
        for name, (launcher, compiler) in launchers(args.net).items():
            # The stand-in for MPI over the C API has too few calls for the irregular rows.
            if name in (*args.peers, *OURS) and (name, source) != (C, "irregular.c"):
                crashes = (name, source) == ("ompi4-ofi", "patterns.c") and args.net != "psm3"
                rows = argument or ALL_BUT_PROBE_PING * crashes
                found.append((name, f"{launcher} {build(source, compiler, scratch)} {rows}"))
    return found


def collect(programs: list[tuple[str, str]], rounds: int) -> tuple[list[Sample], bool]:
    """All the samples, and whether every run succeeded. A program that fails is not run again.

    In the extra rounds, only programs run that have missed the commonest placement on some row.
    """
    found: dict[tuple[str, str], list[Sample]] = {program: [] for program in programs}
    failed = set()
    try:
        for nth in range(1, rounds + EXTRA_ROUNDS + 1):
            commonest = next(placements(list(chain(*found.values()))), [])
            for (name, command), samples in found.items():
                if command in failed or nth > rounds and not lacking(samples, commonest):
                    continue
                which = f"round {nth} of {rounds}" if nth <= rounds else "extra round"
                print(f"{which}: {name}", file=sys.stderr)
                new, succeeded = measure(name, command)
                samples.extend(new)
                if not succeeded:
                    failed.add(command)
    except KeyboardInterrupt:
        return list(chain(*found.values())), False
    return list(chain(*found.values())), not failed


def ratios(table: Table, rows: list[str], name: str, others: list[str]) -> dict[str, float]:
    """How many times as fast as the best of `others` a column is, on the rows that it has."""
    found = {}
    for row in rows:
        power = -1 if table.units[row] == "ns" else 1
        speed = {column: value**power for column, value in table.rows[row].items()}
        best = max((speed[other] for other in others if other in speed), default=None)
        if name in speed and best:
            found[row] = speed[name] / best
    return found


def print_markdown(heading: list[str], lines: list[list[str]]) -> None:
    print()
    for cells in heading, ["---"] * len(heading), *lines:
        print(f"| {' | '.join(cells)} |")


def show_rows(table: Table, rows: list[str], peers: list[str]) -> None:
    against = [ratios(table, rows, name, peers) for name in OURS]
    lines = []
    for row in rows:
        values, unit = table.rows[row], table.units[row]
        digits = 0 if unit == "ns" else 2
        cells = [f"{values[name]:.{digits}f}" if name in values else "" for name in peers + OURS]
        cells += [f"{ratio[row]:.2f}" if row in ratio else "" for ratio in against]
        lines.append([row, unit, *cells])
    heading = ["row", "unit", *peers, *OURS, *(f"{name} against the best peer" for name in OURS)]
    print_markdown(heading, lines)


def show_summary(table: Table, sets: dict[str, list[str]], peers: list[str]) -> None:
    lines = []
    for name, others in (RUST, peers), (C, peers), (PLUGIN, peers), (C, [RUST]):
        for title, rows in sets.items():
            if not (found := ratios(table, rows, name, others)):
                continue
            mean = statistics.geometric_mean(min(it, LARGEST_RATIO) for it in found.values())
            median, worst = statistics.median(found.values()), min(found, key=found.__getitem__)
            against = "the best peer" if others is peers else RUST
            figures = [f"{len(found)}", f"{mean:.2f}", f"{median:.2f}"]
            figures.append(f"{found[worst]:.2f} ({worst})")
            lines.append([f"{name} against {against}", title, *figures])
    print_markdown(["speed of", "set", "rows", "geometric mean", "median", "worst row"], lines)


def is_long_collective(row: str) -> bool:
    kind, size = row.rsplit("_", 1)
    return kind in ("allreduce", "bcast", "allgather", "alltoall") and int(size) > 256


def show(table: Table, peers: list[str]) -> None:
    transfers = [row for row in TRANSFERS + QUEUES if row in table.rows]
    irregular = [row for row in table.rows if row.rsplit("_", 1)[0] in IRREGULAR]
    patterns = [row for row in table.rows if row not in transfers + irregular + CURVES]
    sets = {"transfers": transfers, "patterns": patterns, "irregular": irregular}
    sets = {title: rows for title, rows in sets.items() if rows}
    if not sets:
        return
    if table.floor is None:
        print("\n## Rows that met no floor in common, and so compare only roughly")
    else:
        print(f"\n## A floor of {table.floor:.0f} ns")
    for rows in sets.values():
        show_rows(table, rows, peers)
    if len(sets) > 1:
        sets["all"] = transfers + patterns + irregular
    if patterns:
        short = [row for row in patterns if not is_long_collective(row)]
        sets["patterns, but no long collectives"] = short
    show_summary(table, sets, peers)


def main() -> None:
    args = arguments()
    with tempfile.TemporaryDirectory() as scratch:
        samples, is_whole = collect(commands(args, Path(scratch)), args.rounds)
    found = tables(samples)
    for table in found:
        show(table, args.peers)
    if found and not args.no_plot:
        draw(found[0], RUST, ROOT / "target/performance.svg")
    sys.exit(not is_whole)


if __name__ == "__main__":
    main()
