"""Draw the table of loading speeds."""

from matplotlib.figure import Figure

COLOURS = ["#0b5cad", "#5ba7e8", "#6b6b6b", "#9a9a9a", "#c8c8c8"]


def draw(table, path):
    names = table.header[1:]
    figure = Figure(figsize=(11, 2.7), layout="constrained")
    panels = figure.subplots(1, len(table.rows), sharey=True)
    for panel, (workload, *ratios) in zip(panels, table.rows, strict=True):
        speeds = [ratio.median for ratio in ratios]
        bars = panel.barh(names, speeds, color=COLOURS)
        panel.bar_label(bars, fmt="%.1fx", padding=3, bbox={"color": "white", "pad": 0})
        panel.axvline(1, color="black", linewidth=0.8, linestyle=":", zorder=0)
        panel.set(title=workload, xlim=(0, 1.35 * max(speeds)), xticks=[])
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(left=False)
    panels[0].invert_yaxis()
    figure.suptitle(f"{table.title} (the dotted line)")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
