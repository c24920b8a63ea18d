"""Draw a file from `aprefetch.trace` as a picture, for when Perfetto is not at hand."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

COLOURS = {
    "start-up": "tab:gray",
    "fetch": "tab:blue",
    "staging": "tab:cyan",
    "copy": "tab:orange",
    "transform": "tab:purple",
    "wait": "tab:red",
    "step": "tab:green",
}


def draw(events):
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    figure = Figure(figsize=(10, 2.2 + 0.5 * len(tracks)), layout="constrained")
    spans, queue = figure.subplots(2, sharex=True, height_ratios=[len(tracks), 1.5])
    bars, levels = defaultdict(list), defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            bars[event["tid"], event["name"]].append((event["ts"] / 1e3, event["dur"] / 1e3))
        elif event["ph"] == "C":
            levels[event["name"]].append((event["ts"] / 1e3, event["args"]["batches"]))

    legend = {}
    for (track, stage), intervals in bars.items():
        colour = COLOURS.get(stage, "silver")
        legend[stage] = spans.broken_barh(
            intervals, (track - 0.35, 0.7), color=colour, linewidth=0.3
        )
        starts = [start for start, length in intervals if length > 2]
        spans.vlines(starts, track - 0.35, track + 0.35, color="white", linewidth=0.6)
    spans.set_yticks(list(tracks), list(tracks.values()))
    spans.invert_yaxis()
    figure.legend(legend.values(), legend, loc="outside upper right", ncols=8, frameon=False)
    for points in levels.values():
        queue.step(*zip(*points, strict=True), where="post")
    queue.yaxis.get_major_locator().set_params(integer=True)
    queue.set(xlabel="milliseconds", ylabel="batches\nqueued")
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    draw(json.loads(arguments.trace.read_text())["traceEvents"]).savefig(arguments.picture, dpi=110)
