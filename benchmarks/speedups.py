"""Draws the README's picture from the summary in docs/performance.md. It needs the `plot` extra."""

import pathlib
import re

import matplotlib.pyplot as plt

DOCS = pathlib.Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| (.+?) \| (.+?) \| (.+?) \| ([\d.]+) \| ([\d.]+) \|$", re.M)

rows = ROW.findall((DOCS / "performance.md").read_text().split("\n## ")[1])
figure, plot = plt.subplots(figsize=(9, 8), layout="constrained")
for machine in dict.fromkeys(row[0] for row in rows):
    places, means = zip(*((i, float(row[3])) for i, row in enumerate(rows) if row[0] == machine), strict=True)
    plot.bar_label(plot.barh(places, means, label=machine), fmt="%.2f", padding=3)
plot.plot([float(row[4]) for row in rows], range(len(rows)), "k|", markersize=9, label="The worst case")
plot.axvline(1, color="grey", linestyle=":")
plot.set_yticks(range(len(rows)), [f"{work}, against {peer}" for _, work, peer, *_ in rows])
plot.set(xlabel="Times as fast, as a geometric mean", ylim=(len(rows) - 0.4, -0.6))
plot.spines[["top", "right"]].set_visible(False)
plot.legend(frameon=False, loc="upper right", fontsize="small")
figure.savefig(DOCS / "speedups.png", dpi=90)
