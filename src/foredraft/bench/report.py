"""One HTML file that needs no network and runs no script, and each of its plots as an SVG file."""

from __future__ import annotations

from pathlib import PurePath
from typing import Any

import jinja2

from foredraft import machine
from foredraft.bench import charts, passes, tables
from foredraft.bench.headline import headline
from foredraft.bench.plots import PlotName, plots_of
from foredraft.bench.results import Results, Row

SVG_OPENING = "<!-- foredraft bench -->\n"
HTML_OPENING = f"<!doctype html>{SVG_OPENING}"
"""The first bytes of each file, by which a later run knows that it may replace the file."""

_TITLES = {
    "speedup": "Speculative against plain decoding",
    "table1": "The paper's Table 1, on this machine",
    "figure1": "The paper's Figure 1, on this machine",
}


def html_report(results: Results) -> str:
    return HTML_OPENING + _template("report.html").render(
        results=results,
        title=_TITLES[results.experiment],
        headline=headline(results),
        best=_best(results),
        table=tables.results_table(results),
        plots=plots_of(results),
        workloads={workload.name: workload for workload in results.workloads},
        passes=passes,
    )


def svg_plots(results: Results) -> dict[PlotName, str]:
    """Each plot as an SVG file, with a caption that names the model and the processor."""
    template, hardware = _template("plot.svg"), results.hardware
    threads = f"{hardware.threads} thread{'s' * (hardware.threads > 1)}"
    caption = f"{PurePath(results.model).name or results.model} · {hardware.processor}, {threads}"
    return {name: SVG_OPENING + template.render(plot=plot, caption=caption) for name, plot in plots_of(results).items()}


def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("foredraft.bench"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(interval=tables.interval, number=tables.number, bytes=machine.format_bytes)
    environment.filters.update(fitted=charts.fitted, prompt_text=_prompt_text)
    environment.globals.update(MARGIN=charts.MARGIN)
    return environment.get_template(name)


def _best(results: Results) -> Row | None:
    """The fastest draft over all the prompts. The paper's experiments have no single figure."""
    best = tables.ranked(tables.sections(results)[-1])[0]
    return best if results.experiment == "speedup" and best.speedup else None


def _prompt_text(prompt: Any) -> str:
    """A prompt, or a chat's last message."""
    last = prompt[-1].get("content") if isinstance(prompt[-1], dict) else prompt
    return str(last)
