"""The figures as Markdown tables. A figure that is missing leaves a dash."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from benchmarks.gpu.sizes import REAL, Size

_RATE, _RATIO = "{:.1f} tokens/s", "{:.2f}x"


def gpu_tables(figures: Mapping[str, Any], size: Size) -> str:
    def shown(form: str, *names: str, of: Callable[..., float] = float) -> str:
        return form.format(of(*map(figures.get, names))) if all(name in figures for name in names) else "-"

    def milliseconds(name: str) -> str:
        return shown("{:.2f} ms", name, of=lambda seconds: 1e3 * seconds)

    def goal(label: str, form: str, name: str, over: str | None, target: float, *, most: bool = False) -> list[str]:
        row = [label, "-", f"at {'most' if most else 'least'} {form.format(target)}", "-"]
        if name in figures and (over is None or over in figures):
            value = figures[name] / figures.get(over, 1)
            row[1] = form.format(value)
            if size == REAL:
                row[3] = "yes" if (value <= target if most else value >= target) else "NO"
        return row

    def drafting(name: str) -> list[str]:
        agreement, each = shown("{:.1%}", f"{name} agreement"), shown("{:.2f}", f"{name} round")
        return [shown(_RATE, name), f"agreement {agreement}, tokens a round {each}"]

    goals = [
        goal("Plain decoding", _RATE, "none", None, 160),
        goal("A pass of 16 rows over a pass of one", _RATIO, "16 rows", "1 rows", 1.05, most=True),
        goal("With the draft, against our plain decoding", _RATIO, "draft", "none", 1.7),
        goal("With the head", _RATE, "head", None, 400),
        goal(f"Prefill of {size.prefill:,} tokens, against transformers", _RATIO, "their prefill", "prefill", 0.8),
    ]
    bandwidth = shown("{:.0f} GB/s", "bytes", "read", of=lambda count, seconds: count / seconds / 1e9)
    rows = ", ".join(f"{count} rows {milliseconds(f'{count} rows')}" for count in (16, 32, 64))
    contenders = [
        ["A bare read of the weights", milliseconds("read"), bandwidth],
        ["Foredraft, a pass of one row", milliseconds("1 rows"), rows],
        ["Foredraft, plain", shown(_RATE, "none"), ""],
        ["Foredraft, with the draft", *drafting("draft")],
        ["Foredraft, with the head", *drafting("head")],
        ["transformers, eager", shown(_RATE, "eager"), ""],
        ["transformers, compiled with a static cache", shown(_RATE, "compiled"), ""],
        ["transformers, assisted by the draft", shown(_RATE, "assisted"), ""],
        ["Foredraft, prefill", milliseconds("prefill"), ""],
        ["transformers, prefill", milliseconds("their prefill"), ""],
    ]
    title = (
        f"{figures.get('machine', 'An unknown device')}. Random weights in the shapes of {size.target.name} and "
        f"{size.draft.name}, {size.dtype}. One greedy request, {size.reply} tokens after {size.context}."
    )
    tables = (
        _table(["Measure", "Measured", "Target on an H100", "Met"], goals),
        _table(["", "Measured", ""], contenders),
    )
    return "\n\n".join([title, *tables])


def cpu_table(figures: Mapping[str, Any], size: Size, thread_counts: Sequence[int]) -> str:
    rows = []
    for threads in thread_counts:
        cells = ["-"] * 4
        if found := figures.get(f"{threads} threads"):
            one, read, eight, prefill = found
            cells = [
                f"{1e3 * one:.1f} ms",
                f"{read / one / 1e9:.1f} GB/s",
                f"{eight / one:.2f}x",
                _RATE.format(prefill),
            ]
        rows.append([str(threads), *cells])
    title = f"{figures.get('processor', 'An unknown processor')}. The CPU kernels on {size.draft.name}, {size.dtype}."
    return f"{title}\n\n{_table(['Threads', 'A pass of one row', 'Weights read', '8 rows over one', 'Prefill'], rows)}"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = header, ["-" * width for width in widths], *rows
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
