"""Draws docs/benchmarks.svg from what `tools/benchmark --json FILE` wrote.

Usage: tools/setup plot && .venv-plot/bin/python tools/plot_benchmarks.py FILE...
"""

import json
import sys
from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

UNIT = "x cp + sync"

figures = [figure for name in sys.argv[1:] for figure in json.loads(Path(name).read_text())]
figures = [figure for figure in reversed(figures) if figure["unit"] == UNIT and figure["bar"]]
cases = [figure["case"] for figure in figures]
rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "reshard", "font.size": 9})
plot = Figure(figsize=(8, 0.3 * len(figures) + 1), layout="constrained")
axes = plot.subplots()
colors = ["#c0504d" if figure["missed"] else "#4f81bd" for figure in figures]
axes.barh(cases, [figure["value"] for figure in figures], color=colors, height=0.6)
bars = [float(figure["bar"].split()[-1]) for figure in figures]
axes.scatter(bars, cases, marker="|", s=200, color="black", label="target")
axes.axvline(1, color="gray", linestyle=":", label="cp + sync")
axes.set_xlabel("time, as a multiple of cp + sync of the same files")
axes.spines[["top", "right"]].set_visible(False)
axes.legend(loc="upper right", frameon=False)
plot.savefig(Path(__file__).parents[1] / "docs/benchmarks.svg", metadata={"Date": None})
