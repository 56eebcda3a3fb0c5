"""Draws latency, bandwidth and message rate against size."""

from math import nan
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from samples import Table

PANELS = {
    "latency": "Latency, ns (lower is better)",
    "stream": "Bandwidth, GB/s",
    "rate": "Message rate, M/s",
}


def size_label(size: int) -> str:
    exponent = (size.bit_length() - 1) // 10
    return f"{size >> 10 * exponent}{['', 'K', 'M'][exponent]}"


def draw(table: Table, ours: str, path: Path) -> None:
    figure = Figure(figsize=(13, 4), layout="constrained")
    for nth, (kind, title) in enumerate(PANELS.items(), 1):
        axes = figure.add_subplot(1, len(PANELS), nth)
        sizes = sorted(int(row.split("_")[1]) for row in table.rows if row.startswith(kind))
        columns = [table.rows[f"{kind}_{size}"] for size in sizes]
        for name in dict.fromkeys(name for column in columns for name in column):
            colour, width = ("black", 2.5) if name == ours else (None, 1.2)
            values = [column.get(name, nan) for column in columns]
            axes.plot(sizes, values, marker=".", label=name, color=colour, linewidth=width)
        axes.set_xscale("log", base=2)
        axes.set_xticks(sizes, [size_label(size) for size in sizes])
        axes.set(title=title, xlabel="message size, bytes")
        axes.grid(alpha=0.3)
        if kind == "latency":
            axes.axhline(table.floor or nan, color="grey", linestyle=":", label="floor")
            axes.set_yscale("log")
            axes.legend()
        else:
            axes.set_ylim(bottom=0)
    floor = f", where a bare cache line takes {table.floor:.0f} ns" if table.floor else ""
    figure.suptitle(f"Two ranks on shared memory{floor}")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "nearwire"}):
        figure.savefig(path, metadata={"Date": None})
