"""Shows runs as tables and as a plot."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from cli.bench.load import SLO_ATTAINMENT
from cli.bench.processes import SATURATED
from cli.bench.workload import Limits
from common.text import escape_line

Run = Mapping[str, Any]

AXES = {"rate": "requests a second", "concurrency": "concurrent requests", "speed": "trace speed"}


def print_run(console: Console, run: Run) -> None:
    console.print(
        f"\n{run['load']} {run['level']:g}: {run['requests']} requests "
        f"in {run['duration_s']:.1f} s, {run['output_tokens_per_s']:.1f} output tokens/s, "
        f"{run['cached_tokens']:,} of {run['prompt_tokens']:,} prompt tokens cached\n"
        f"goodput {run['goodput_per_s']:.2f} requests/s ({run['share_in_time']:.0%} in time)"
    )
    table = Table("ms", box=box.SIMPLE_HEAD)
    for name in ("mean", "p50", "p90", "p99"):
        table.add_column(name, justify="right")
    stages = {f"  {name}": figures for name, figures in run["stages_ms"].items()}
    for name, figures in {
        "TTFT (time to first token)": run["first_token_ms"],
        "ITL (inter-token latency)": run["gap_ms"],
        **stages,
    }.items():
        table.add_row(name, *(f"{value:,.1f}" for value in figures.values()))
    console.print(table)
    if run.get("client_cpu_share", 0) > SATURATED:
        console.print(
            f"The load generator was the limit: one of its {run['client_processes']} processes "
            f"used {run['client_cpu_share']:.0%} of a core. Raise --processes, or run it on a "
            "machine with more cores."
        )
    for error, count in list(run["errors"].items())[:5]:
        console.print(escape_line(f"{count} failed: {error}"))


def plot(series: Mapping[str, Sequence[Run]], limits: Limits, path: Path) -> None:
    """Latency against load, a line for each server."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.4), layout="constrained")
    panels = (
        ("TTFT, p90 (s)", lambda r: r["first_token_ms"]["p90"] / 1e3, limits.ttft_s),
        ("ITL, p99 (s)", lambda r: r["gap_ms"].get("p99", 0) / 1e3, limits.itl_s),
        ("share within both limits", lambda r: r["share_in_time"], SLO_ATTAINMENT),
    )
    for axes, (title, value, limit) in zip(figure.subplots(1, 3), panels, strict=True):
        for name, runs in series.items():
            served = sorted(
                (run for run in runs if run["first_token_ms"]), key=lambda r: r["level"]
            )
            axes.plot([run["level"] for run in served], list(map(value, served)), "o-", label=name)
            axes.set_xlabel(AXES[runs[0]["load"]])
        axes.axhline(limit, color="grey", linestyle=":")
        axes.set(title=title, ylim=(0, None))
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path)
