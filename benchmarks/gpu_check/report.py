"""Print each row, and save it at once as a line of JSON."""

import datetime
import json
import os
import platform

import torch

import standin

from ..measure import duration, ratio


def hardware():
    if standin.ACTIVE:
        return "the stand-in runtime, which is no GPU"
    return torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"


class Report:
    def __init__(self, folder, quick):
        folder.mkdir(parents=True, exist_ok=True)
        self.failures = []
        self._path = folder / "gpu_check.jsonl"
        self._context = {
            "hardware": hardware(),
            "times": "modelled" if standin.ACTIVE else "measured",
            "quick": quick,
            "cores": os.cpu_count(),
            "python": platform.python_version(),
            "torch": torch.__version__,
            "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        }
        about = "On {hardware}; {cores} cores, Python {python}, torch {torch}."
        print(about.format_map(self._context), f"Rows are added to {self._path}.")
        if quick:
            print("At this size the times only show that the workloads run.")
        print("A ratio is the median over rounds, with its quartiles.\n")
        kind = self._context["times"]
        _print_line("part", "row", f"step, {kind}", "share of the limit", "notes")
        _print_line(*["---"] * 5)

    def add(self, row):
        with self._path.open("a") as file:
            file.write(json.dumps(row | self._context) + "\n")
        time = share = ""
        if "seconds" in row:
            time, share = duration(row["seconds"]), str(ratio(row["limit_seconds"], row["seconds"]))
        note = row["note"] if row["status"] == "ok" else f"{row['status']}: {row['note']}"
        _print_line(row["part"], row["name"], time, share, note)
        if row["status"] == "failed":
            self.failures.append(f"{row['part']}, {row['name']}")
            print(row.get("details", ""), flush=True)


def _print_line(*cells):
    print("| " + " | ".join(map(str.ljust, cells, (8, 26, 14, 18, 0))) + " |", flush=True)
