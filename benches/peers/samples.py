"""Timings, and which of them may be compared.

A virtual machine's CPUs move between sibling threads, near cores and far cores, which changes every
figure several times over. So each sample carries its floor, the time that a bare cache line took
between the same two processes, and only samples with the same floor share a table.
"""

import shlex
import statistics
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

FLOOR_TOLERANCE = 1.25
MIN_SAMPLES = 3
RUN_LIMIT_S = 120


class Sample(NamedTuple):
    command: str
    row: str
    value: float
    unit: str
    floor: float


class Table(NamedTuple):
    """Medians at one placement, by row and then by command."""

    # None if the samples are of several placements.
    floor: float | None
    units: dict[str, str]
    rows: dict[str, dict[str, float]]


def measure(name: str, command: str) -> tuple[list[Sample], bool]:
    """The samples that `command` has printed, and whether it succeeded."""
    done = subprocess.run(
        ["timeout", "--foreground", str(RUN_LIMIT_S), *shlex.split(command)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    lines = [line.split("\t") for line in done.stdout.splitlines() if line.count("\t") == 3]
    succeeded = done.returncode == 0 and bool(lines)
    if not succeeded:
        outcome = f"{name}: exit {done.returncode}, {len(lines)} samples"
        print(done.stderr[-2000:], outcome, sep="\n", file=sys.stderr)
    samples = [
        Sample(name, row, float(value), unit, float(floor)) for row, value, unit, floor in lines
    ]
    return samples, succeeded


def near(samples: list[Sample], floor: float) -> list[Sample]:
    return [s for s in samples if floor / FLOOR_TOLERANCE <= s.floor <= floor * FLOOR_TOLERANCE]


def placements(samples: list[Sample]) -> Iterator[list[Sample]]:
    """The samples of each placement, the commonest first."""
    while samples:
        floors = {round(s.floor) for s in samples}
        group = max((near(samples, floor) for floor in floors), key=len) or samples
        yield group
        taken = set(group)
        samples = [s for s in samples if s not in taken]


def lacking(samples: list[Sample], group: list[Sample]) -> set[tuple[str, str]]:
    """The rows and commands of `samples` of which `group` has too few."""
    counts = Counter((s.row, s.command) for s in group)
    return {(s.row, s.command) for s in samples if counts[s.row, s.command] < MIN_SAMPLES}


def medians(samples: list[Sample], floor: float | None) -> Table:
    values: dict[tuple[str, str], list[float]] = defaultdict(list)
    for s in samples:
        values[s.row, s.command].append(s.value)
    rows: dict[str, dict[str, float]] = defaultdict(dict)
    for (row, command), cell in values.items():
        rows[row][command] = statistics.median(cell)
    return Table(floor, {s.row: s.unit for s in samples}, dict(rows))


def tables(samples: list[Sample]) -> list[Table]:
    """For each placement, the rows that all their commands met there. Then any other rows."""
    found = []
    for group in placements(samples):
        incomplete = {row for row, _ in lacking(samples, group)}
        if complete := [s for s in group if s.row not in incomplete]:
            found.append(medians(complete, statistics.median(s.floor for s in complete)))
    found.sort(key=lambda table: -len(table.rows))
    rest = [s for s in samples if not any(s.row in table.rows for table in found)]
    return found + [medians(rest, None)] * bool(rest)
