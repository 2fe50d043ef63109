"""Draws bus bandwidth against size, from the rows of `cargo bench --bench mpi -- --json`.

Usage: plot.py OUT.svg < ROWS. It needs matplotlib.
"""

import json
import sys

import matplotlib.pyplot as plt

LINES = {"unchanged": "-", "rewritten": "--"}
LIBRARIES = {"iris_us": ("Iris", "tab:blue"), "mpi_us": ("Open MPI", "tab:orange")}
TICKS = {8: "8 B", 1 << 10: "1 KiB", 1 << 16: "64 KiB", 1 << 20: "1 MiB", 1 << 26: "64 MiB"}


def bus_bandwidth(row, time):
    """In GB/s, as nccl-tests defines it."""
    passes = 2 if row["op"] == "all_reduce" else 1
    return passes * (row["ranks"] - 1) / row["ranks"] * row["bytes"] / row[time] / 1e3


def main():
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    rows = [json.loads(line) for line in sys.stdin]
    if not rows or any(row["version"] != 1 for row in rows):
        sys.exit("plot.py: expected rows of version 1 on standard input")
    ops = list(dict.fromkeys(row["op"] for row in rows))
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "iris", "font.size": 9})
    figure, panels = plt.subplots(1, len(ops), figsize=(3 * len(ops), 3.2), sharey=True, squeeze=False, layout="constrained")
    for op, panel in zip(ops, panels[0]):
        for time, (library, colour) in LIBRARIES.items():
            for mode, line in LINES.items():
                own = [row for row in rows if (row["op"], row["mode"]) == (op, mode)]
                sizes, speeds = [row["bytes"] for row in own], [bus_bandwidth(row, time) for row in own]
                panel.loglog(sizes, speeds, line, color=colour, label=f"{library}, inputs {mode}")
        panel.set_title(op)
        panel.set_xticks(list(TICKS), list(TICKS.values()), fontsize=8)
        panel.minorticks_off()
        panel.yaxis.set_major_formatter("{x:g}")
        panel.grid(alpha=0.3)
    panels[0][0].set_ylabel(f"bus bandwidth (GB/s), {rows[0]['ranks']} ranks")
    figure.legend(*panels[0][0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(sys.argv[1], metadata={"Date": None})


main()
