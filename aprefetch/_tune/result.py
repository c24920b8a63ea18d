"""`Tuning`: what `tune` found, as settings, a table and a plot."""

import os
from collections.abc import Sequence
from typing import Any

from torch.utils.data import DataLoader

from .settings import with_keywords
from .trial import Trial


class Tuning:
    """The trials of one call to `tune`. `str()` is a table."""

    def __init__(
        self, loader: DataLoader[Any], trials: Sequence[Trial], best: int, notes: Sequence[str]
    ) -> None:
        self._loader = loader
        self._trials = tuple(trials)
        self._best = self._trials[best]
        self._notes = tuple(notes)

    @property
    def best(self) -> dict[str, Any]:
        """Keyword arguments for DataLoader: the cheapest setting within noise of the fastest."""
        return dict(self._best.settings)

    @property
    def trials(self) -> tuple[Trial, ...]:
        """One record per setting, starting with the loader as it was given."""
        return self._trials

    def loader(self) -> DataLoader[Any]:
        """Return a loader with the best settings, on the same dataset and sampler."""
        return with_keywords(self._loader, self.best)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw each trial's rate into an image file."""
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            raise ImportError(
                "plot() needs matplotlib, from the extra aprefetch[plot]: "
                "in a clone, run pip install '.[plot]'"
            ) from error
        trials = sorted(self._trials, key=lambda trial: trial.settings["num_workers"])
        figure = Figure(figsize=(8, 1.2 + 0.35 * len(trials)), layout="constrained")
        axes = figure.subplots()
        bars = axes.barh(
            [_label(trial) for trial in trials],
            [trial.batches_per_second for trial in trials],
            color=["tab:green" if trial is self._best else "silver" for trial in trials],
        )
        labels = [f"{t.speedup:.1f}x" if t.batches_per_second else "failed" for t in trials]
        axes.bar_label(bars, labels, padding=3)
        axes.set(xlabel="batches per second", title=f"Best: {_label(self._best)}")
        axes.margins(x=0.1)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(path, dpi=110)

    def __str__(self) -> str:
        width = max(len(_label(trial)) for trial in self._trials)
        lines = [f"  {'setting':{width}}  batches/s  speed-up  first batch    memory  busy"]
        for trial in self._trials:
            line = f"{'*' if trial is self._best else ' '} {_label(trial):{width}}  "
            if trial.first_batch is None:
                lines.append(f"{line}failed: {trial.error}")
                continue
            memory = "-" if trial.memory is None else f"{trial.memory / 2**20:.0f} MiB"
            busy = "-" if trial.busy is None else f"{trial.busy:.0%}"
            lines.append(
                f"{line}{trial.batches_per_second:9.1f}  {trial.speedup:7.2f}x  "
                f"{trial.first_batch:9.2f} s  {memory:>8}  {busy:>4}"
            )
        best = ", ".join(f"{name}={value!r}" for name, value in self.best.items())
        return "\n".join([*lines, f"* best: {best}", *self._notes])


def _label(trial: Trial) -> str:
    settings = trial.settings
    workers, prefetch = settings["num_workers"], settings["prefetch_factor"]
    parts = {
        f"{workers} worker{'s' * (workers != 1)}": True,
        f"prefetch {prefetch}": prefetch not in (None, 2),
        "persistent": settings["persistent_workers"],
        "pinned": settings["pin_memory"],
        f"concurrency {settings.get('concurrency')}": settings.get("concurrency"),
    }
    return ", ".join(part for part, applies in parts.items() if applies)
