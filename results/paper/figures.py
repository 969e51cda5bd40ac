"""The plots."""

from tables import GAINS, MAX_GAIN_ERROR, MAX_HIT_ERROR, PUBLISHED, TITLES

from kvsim.reporting.style import (
    BLUE,
    GREEN,
    GREY,
    INK,
    ORANGE,
    PINK,
    legend,
    name_rows,
    new_figure,
    policy_colour,
    set_axis,
)

SOURCE = "simulated and published"
PANELS = {
    "hit_ratio": ("hit ratio", "share"),
    "requests_per_s": ("requests/s", "count"),
    "ttft_mean_s": ("mean TTFT", "seconds"),
    "ttft_p99_s": ("p99 TTFT", "seconds"),
    "longest_wait_s": ("worst wait", "seconds"),
}


def draw_ablation(table):
    """One engine: a row of panels for each workload, and in each a bar for each policy."""
    workloads = table.groupby("workload")
    title = f"PEEK's ablation on {TITLES[table['engine'].iloc[0]]}"
    size = (13, 2.3 * len(workloads) + 0.8)
    figure, panels = new_figure(title, source=SOURCE, rows=len(workloads), columns=len(PANELS), size=size, sharey=True)
    unused = iter(panels)
    for workload, rows in workloads:
        colours = [policy_colour(policy.replace("baseline", "stock").partition("+")[0]) for policy in rows["policy"]]
        for name, (label, unit) in PANELS.items():
            axes = next(unused)
            axes.barh(range(len(rows)), rows[name], color=colours, height=0.7)
            if name in PUBLISHED:
                axes.plot(rows[PUBLISHED[name]], range(len(rows)), "D", color=INK, markersize=4, label="published")
            axes.locator_params(axis="x", nbins=4)
            set_axis(axes.xaxis, f"{workload}: {label}", unit)
            name_rows(axes, list(rows["policy"]))
    legend(figure)
    return figure


def draw_agreement(table):
    """Every published row, with the band that the median error should stay in."""
    table = table[table["pool"] == "preset"].dropna(subset="published_hit_ratio")
    figure, panels = new_figure("kvsim against PEEK's paper", source=SOURCE, columns=4, size=(13, 4.1))
    colours = dict(zip(table["workload"].unique(), (BLUE, ORANGE, GREEN, PINK), strict=True))
    for axes, name in zip(panels, ["hit_ratio", *GAINS], strict=True):
        is_gain = name in GAINS
        theirs, ours = (f"gain_{column}" if is_gain else column for column in (PUBLISHED[name], name))
        top = 1.05 * table[[theirs, ours]].max(axis=None) if is_gain else 1
        margins = (0, MAX_GAIN_ERROR * top) if is_gain else (MAX_HIT_ERROR, MAX_HIT_ERROR)
        low, high = ([sign * margins[0], top + sign * margins[1]] for sign in (-1, 1))
        axes.fill_between([0, top], low, high, color=GREY, alpha=0.2, linewidth=0, label="target for the median")
        for (engine, workload), rows in table.groupby(["engine", "workload"]):
            colour = colours[workload]
            look = {"marker": "o"} if engine == "sglang" else {"marker": "s", "markerfacecolor": "none"}
            axes.plot(rows[theirs], rows[ours], linestyle="", color=colour, label=f"{engine} {workload}", **look)
        axes.set(xlim=(0, top), ylim=(0, top), title=GAINS.get(name, "hit ratio"))
        set_axis(axes.xaxis, "published", "count" if is_gain else "share")
        set_axis(axes.yaxis, "simulated", "count" if is_gain else "share")
    legend(figure)
    return figure
