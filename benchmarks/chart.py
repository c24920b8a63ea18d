"""Draw the speeds on photographs, and under them those of moving batches."""

from matplotlib.figure import Figure

OURS, PEERS = "#0b5cad", "#9a9a9a"


def _bars(panel, names, ratios, title):
    speeds = [ratio.median for ratio in ratios]
    colours = [OURS if name.startswith("aprefetch") else PEERS for name in names]
    bars = panel.barh(names, speeds, color=colours)
    panel.bar_label(bars, fmt="%.1fx", padding=3, bbox={"color": "white", "pad": 0})
    panel.axvline(1, color="black", linewidth=0.8, linestyle=":", zorder=0)
    panel.set(title=title, xlim=(0, 1.35 * max(speeds)), ylim=(len(names) - 0.4, -0.6), xticks=[])
    panel.spines[["top", "right", "bottom"]].set_visible(False)
    panel.tick_params(left=False)


def draw(photos, loading, path):
    figure = Figure(figsize=(11, 5.4), layout="constrained")
    top, bottom = figure.subfigures(2)
    names, ratios, _ = zip(*photos.rows, strict=True)
    _bars(top.subplots(), names, ratios, None)
    panels = bottom.subplots(1, len(loading.rows), sharey=True)
    for panel, (workload, *ratios) in zip(panels, loading.rows, strict=True):
        _bars(panel, loading.header[1:], ratios, workload)
    for part, table in ((top, photos), (bottom, loading)):
        part.suptitle(f"{table.title} (the dotted line)")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
