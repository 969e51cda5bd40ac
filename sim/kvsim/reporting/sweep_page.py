"""The report of a sweep."""

import re

from kvsim.experiments.display import describe
from kvsim.reporting.frontier import plot_frontier
from kvsim.reporting.page import PageSection, PageTable, Report, settings_section
from kvsim.reporting.sweep_figures import numeric_axes, plot_gains, plot_sweep
from kvsim.sweeps.display import cell_table
from kvsim.sweeps.findings import findings
from kvsim.sweeps.result import Sweep


def sweep_report(sweep: Sweep) -> Report:
    summary = sweep.summary
    experiment = summary["experiment"]
    table = cell_table(summary, sweep.runs, whole=True)
    *notes, counts, _ = table.notes
    has_bars = len(experiment["seeds"]) > 1 or any(cell["resampled"] for cell in summary["cells"])
    sections = []
    if summary["ranking"]:
        note = "A bar is the 95% interval of the ratio." * has_bars
        sections.append(PageSection("Ranking", note, {"gains": plot_gains(sweep)}))
    if summary["completed"]:
        curves = {"against-" + re.sub(r"[^\w.-]", "_", x): plot_sweep(sweep, x) for x in numeric_axes(summary)}
        note = "A bar is the 95% interval, which covers no error of the model." * has_bars
        sections += [PageSection("Curves", note, curves)] if curves else []
        sections.append(PageSection("Frontier", "Lower left is better.", {"frontier": plot_frontier(sweep)}))
    axes = {f"{name} (axis)": ", ".join(map(str, values)) for name, values in experiment["axes"].items()}
    sections += [
        PageSection("Cells", " ".join(notes), table=PageTable.of(table)),
        settings_section({**experiment["fixed"], **axes, "seeds": ", ".join(map(str, experiment["seeds"]))}),
    ]
    setups = {describe(run) for run in sweep.runs.values()}
    workloads = ", ".join(dict.fromkeys(cell["workload"] for cell in summary["cells"]))
    subject = setups.pop() if len(setups) == 1 else f"{workloads}, simulated"
    return Report([*findings(summary, sweep.runs), counts], summary["warnings"], f"Sweep of {subject}", sections)
