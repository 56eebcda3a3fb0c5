"""Timings, and which of them may be compared.

A virtual machine's CPUs move between sibling threads, near cores and far cores, which changes every
figure several times over. So each sample carries its floor, the time that a bare cache line took
between the same two processes, and only samples with the same floor share a table.
"""

import shlex
import statistics
import subprocess
import sys
from collections import defaultdict
from typing import NamedTuple

FLOOR_TOLERANCE = 1.25
MIN_SAMPLES = 5
RUN_LIMIT_S = 120


class Sample(NamedTuple):
    command: str
    row: str
    value: float
    unit: str
    floor: float


class Table(NamedTuple):
    """Medians at one placement, by row and then by command."""

    floor: float
    units: dict[str, str]
    rows: dict[str, dict[str, float]]


def measure(name: str, command: str) -> list[Sample]:
    done = subprocess.run(
        ["timeout", str(RUN_LIMIT_S), *shlex.split(command)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    lines = [line.split("\t") for line in done.stdout.splitlines() if line.count("\t") == 3]
    if done.returncode or not lines:
        sys.exit(f"{done.stderr[-2000:]}\n{name}: exit {done.returncode}, {len(lines)} samples")
    return [
        Sample(name, row, float(value), unit, float(floor)) for row, value, unit, floor in lines
    ]


def near(samples: list[Sample], floor: float) -> list[Sample]:
    return [s for s in samples if floor / FLOOR_TOLERANCE <= s.floor <= floor * FLOOR_TOLERANCE]


def tables(samples: list[Sample]) -> list[Table]:
    """A table for each placement with enough samples in every cell, the commonest first."""
    cells = dict.fromkeys((s.row, s.command) for s in samples)
    found = []
    while samples:
        floors = {round(s.floor) for s in samples}
        group = max((near(samples, floor) for floor in floors), key=len)
        taken = set(group)
        samples = [s for s in samples if s not in taken]
        values: dict[tuple[str, str], list[float]] = {cell: [] for cell in cells}
        for s in group:
            values[s.row, s.command].append(s.value)
        if all(len(cell) >= MIN_SAMPLES for cell in values.values()):
            rows: dict[str, dict[str, float]] = defaultdict(dict)
            for (row, command), cell in values.items():
                rows[row][command] = statistics.median(cell)
            floor = statistics.median(s.floor for s in group)
            found.append(Table(floor, {s.row: s.unit for s in group}, rows))
    return found
