"""The look that all figures share: colours that stay with a policy, axes with units, and saving."""

import io
import os
import re
import warnings
import zlib
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from kvsim.experiments.display import duration, metric_named
from kvsim_traces.errors import InputError, suggest
from kvsim_traces.output import staged

# The first six are Okabe and Ito's, and the next three Paul Tol's. They can be told apart with colour blindness.
BLUE, ORANGE, GREEN, RED, PINK, SKY = "#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9"
INDIGO, OLIVE, WINE, VIOLET, GREY, INK = "#332288", "#999933", "#882255", "#9d7bff", "#8a8a8a", "#222222"
PALETTE = (BLUE, ORANGE, GREEN, RED, PINK, SKY, INDIGO, OLIVE, WINE, VIOLET)
PURPLE, SAND, BROWN, ROSE, SLATE = "#aa4499", "#c2a83e", "#7a4a1d", "#cc6677", "#4d6273"
_USERS = ("#e6007e", "#00b8d4", "#7cb342", "#6a1b9a", "#ff7043", "#00574b", "#b71c1c", "#3d5afe")
"""For users' own policies. No built-in one has any of these."""
_OWNERS = {
    BLUE: ("stock", "baselines", "fcfs", "lru", "round-robin", "prefix", "simulated"),
    ORANGE: ("peek", "least-loaded", "segment", "measured"),
    GREEN: ("smith", "lfu", "cache-aware"),
    RED: ("clpm", "s3-fifo", "kv-cost"),
    PINK: ("lpm", "slru", "scorers"),
    SKY: ("shortest-prefill", "fifo", "session"),
    INDIGO: ("dfs-weight", "tail-lru", "lmetric"),
    OLIVE: ("k-lpm", "ttl", "random"),
    WINE: ("vtc", "quota"),
    VIOLET: ("dlpm", "workload-aware"),
    PURPLE: ("continuum",),
    SAND: ("active-sessions", "doorkeeper"),
    BROWN: ("hrrn", "data-parallel"),
    ROSE: ("cache-aware-window", "deadline"),
    SLATE: ("priority", "strict-priority"),
    GREY: ("no-cache",),
    INK: ("belady", "published"),
}
_FIXED = {name: colour for colour, names in _OWNERS.items() for name in names}
_POLICY_WORD = re.compile(r"(?:(?:admission|eviction|router)=|(?![^:=]*=))(?:\S*\.py:)?([\w-]+)(?::(\S*))?")
_DASHES = ("-", "--", ":", "-.")
_MARKERS = ("o", "s", "^", "D", "v", "P", "X")
_LONGEST_LABEL = 48
_EXPECTED = "expected error of the mean"
FORMATS = ("png", "svg", "pdf")
_UNDATED = {"png": {"Software": None}, "svg": {"Date": None}, "pdf": {"CreationDate": None}}

Unit = Literal["seconds", "count", "share", "bytes"]


class Chart(Figure):
    """A figure that Jupyter shows without pyplot, whose global state a library should leave alone."""

    def _repr_png_(self) -> bytes:
        return render(self, "png")


def new_figure(
    title: str,
    *,
    source: str,
    rows: int = 1,
    columns: int = 1,
    size: tuple[float, float] = (8, 4.2),
    ax: Axes | None = None,
    **shared: Any,
) -> tuple[Figure, list[Axes]]:
    """`source` says where the numbers come from: simulated, measured on CPU, measured on GPU or published.

    With a user's `ax`, that is the one panel.
    """
    heading = f"{title} ({source})".replace("$", r"\$")
    if ax is None:
        figure: Figure = Chart(figsize=size, dpi=110, layout="constrained")
        figure.suptitle(heading, x=0.01, ha="left", fontsize=12, fontweight="bold")
        panels = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    elif isinstance(ax, Axes):
        figure, panels = ax.figure.figure, [ax]
        ax.set_title(heading, loc="left", fontsize=10)
    else:
        raise InputError(
            f"ax must be one Axes, and this is of the type {type(ax).__name__}. Give one, such as axes[0]."
        )
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e6e6e6", linewidth=0.7)
        axes.set_axisbelow(True)
    return figure, panels


def styles(labels: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Keywords for `Axes.plot` by label. A policy has one colour in every figure.

    A dash or a marker tells apart lines of one colour, and then stands for the same conditions under every policy.
    Labels that name no policy are told apart by colours.
    """
    parts = {label: _policy_and_rest(label) for label in labels}
    colours = {label: policy and _colour_of(policy) for label, (policy, _) in parts.items()}
    unnamed = [label for label, colour in colours.items() if not colour]
    free = [colour for colour in PALETTE if colour not in colours.values()] or PALETTE
    colours |= {label: free[place % len(free)] for place, label in enumerate(unnamed)}
    shared = [label for label in parts if list(colours.values()).count(colours[label]) > 1]
    rests = list(dict.fromkeys(parts[label][1] for label in shared))
    taken, found = set(), {}
    for label, colour in colours.items():
        variant = rests.index(parts[label][1]) if label in shared else 0
        while (colour, variant) in taken:
            variant += 1
        taken.add((colour, variant))
        found[label] = {
            "color": colour,
            "linestyle": _DASHES[variant % len(_DASHES)],
            "marker": _MARKERS[variant % len(_MARKERS)],
            "markersize": 4,
            "label": plain(label),
        }
    return found


def restyled(style: dict[str, Any], **changes: Any) -> dict[str, Any]:
    return style | changes


def names_policy(label: str) -> bool:
    return _policy_and_rest(label)[0] is not None


def policy_colour(label: str) -> str | None:
    policy = _policy_and_rest(label)[0]
    return policy and _colour_of(policy)


def _colour_of(policy: str) -> str:
    return _FIXED.get(policy) or _USERS[zlib.crc32(policy.encode(errors="replace")) % len(_USERS)]


def _policy_and_rest(label: str) -> tuple[str | None, str]:
    """In `admission=stock eviction=lfu`, the policy that is not a default decides. Its settings count as conditions."""
    words = label.replace(", ", " ").split()
    named = [match for word in words if (match := _POLICY_WORD.fullmatch(word)) and _is_policy(match)]
    policy = next((match for match in named if _FIXED.get(match[1]) != BLUE), named[0] if named else None)
    if policy is None:
        return None, label
    return policy[1], " ".join(filter(None, (policy[2] if word == policy[0] else word for word in words)))


def _is_policy(word: re.Match[str]) -> bool:
    """A bare word is one if it is built in, or is written like a class."""
    return word[1] in _FIXED or word.start(1) > 0 or word[1].lstrip("_")[:1].isupper()


def plain(text: object) -> str:
    """A user's text as a label: not a formula, not hidden for a leading underscore, and of a length that fits."""
    label = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))
    if len(label) > _LONGEST_LABEL:
        label = f"{label[: _LONGEST_LABEL // 2]}…{label[1 - _LONGEST_LABEL // 2 :]}"
    return ("\u200b" if label.startswith("_") else "") + label.replace("$", r"\$")


def chosen(metric: str, choices: Collection[str]) -> str:
    if metric not in choices:
        raise InputError(f"This figure cannot show the metric {metric!r}. {suggest(str(metric), choices)}")
    return metric


def legend(figure: Figure, ax: Axes | None = None) -> None:
    """One legend for all panels, below them, where it hides no data. A user's `ax` gets one of its own."""
    if ax is not None:
        if ax.get_legend_handles_labels()[0]:
            ax.legend(frameon=False, fontsize=9)
        return
    entries: dict[str, Artist] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    if entries:
        columns = max(1, int(figure.get_figwidth() * 13) // (max(map(len, entries)) + 8))
        figure.legend(entries.values(), entries, loc="outside lower center", ncols=columns, frameon=False, fontsize=9)


def draw_expected(axes: Axes, y: float, ends: Sequence[float], colour: str) -> None:
    """The expected error of a mean on the x axis, with one entry in the legend however many there are."""
    if not ends:
        return
    look: dict[str, Any] = {"alpha": 0.3, "linewidth": 5}
    if not any(drawn.get_label() == _EXPECTED for drawn in axes.collections):
        axes.hlines([], [], [], GREY, label=_EXPECTED, **look)
    axes.hlines(y, ends[0], ends[1], colour, **look)


def name_rows(axes: Axes, names: Sequence[str]) -> None:
    """Label the rows 0, 1, 2… of a horizontal chart, from the top."""
    axes.set_yticks(range(len(names)), map(plain, names), fontsize=9)
    axes.set_ylim(max(len(names), 1) - 0.5, -0.5)
    for panel in axes.get_shared_y_axes().get_siblings(axes):
        panel.grid(False, axis="y")


def unit_of(metric: str) -> Unit:
    """Of a figure of a run."""
    known = metric_named(metric)
    return "seconds" if known.spell is duration else "share" if known.spell(1).endswith("%") else "count"


def set_axis(axis: Axis, label: str, unit: Unit = "count", *, log: bool = False) -> None:
    """Name an axis and spell its ticks as `200 ms`, `1.5M`, `40%` or `30 GB`. Call it after plotting."""
    axis.set_label_text(label)
    if log:
        axis.axes.set(**{"xscale" if axis is axis.axes.xaxis else "yscale": "log"})
        low, high = sorted(axis.get_view_interval())
        steps = (1,) if high > 300 * low else (1, 2, 5) if high > 12 * low else (1, 1.5, 2, 3, 5, 7)
        axis.set_major_locator(LogLocator(subs=steps, numticks=12))
        axis.set_minor_formatter(NullFormatter())
    axis.set_major_formatter(FuncFormatter(lambda value, _: _spell(value, unit)))


def _spell(value: float, unit: Unit) -> str:
    if unit == "share":
        return f"{round(value * 100, 6):g}%"
    if unit == "seconds":
        return f"{value * 1e3:.4g} ms" if 0 < abs(value) < 1 else f"{value:,.6g} s"
    suffixes = (" B", " kB", " MB", " GB", " TB") if unit == "bytes" else ("", "k", "M", "B", "T")
    power = sum(abs(value) >= 1000**n for n in range(1, len(suffixes)))
    return f"{value / 1000**power:.4g}{suffixes[power]}"


def render(figure: Figure, kind: str) -> bytes:
    """The same figure always gives the same bytes, so regenerated results show no difference."""
    buffer = io.BytesIO()
    with (
        matplotlib.rc_context({"svg.hashsalt": "kvsim", "svg.fonttype": "none", "pdf.fonttype": 42}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # an SVG leaves the choice of font to its viewer
        figure.savefig(buffer, format=kind, metadata=_UNDATED[kind])
    return buffer.getvalue()


def save_figure(
    figure: Figure, path: str | os.PathLike[str], *, overwrite: bool = False, option: str = "--out"
) -> None:
    """Write a PNG, an SVG or a PDF, whole or not at all."""
    kind = Path(path).suffix.lower().removeprefix(".")
    if kind not in FORMATS:
        raise InputError(
            f"{option} {path}: a figure is saved as PNG or SVG, or as PDF. End the name in .png, .svg or .pdf."
        )
    with staged(Path(path), option=option, overwrite=overwrite) as scratch:
        scratch.write_bytes(render(figure, kind))
