"""The report as a reader sees it."""

import dataclasses
import re
from pathlib import Path

import pytest

from foredraft.bench import report
from foredraft.bench.headline import headline
from foredraft.bench.intervals import Estimate
from tests.bench import files
from tests.server.browser import CHROMIUM, Browser


@pytest.mark.skipif(CHROMIUM is None, reason="there is no chromium on PATH")
@pytest.mark.parametrize("experiment", [["-d", "lookup"], ["--paper", "table1"], ["--paper", "figure1"]], ids=" ".join)
def test_it_opens_with_the_result_and_is_readable_on_a_phone(bench, results, draft, tmp_path, experiment):
    assert bench(files.problems(), files.articles(), "-d", draft, *experiment).status == 0
    with Browser(tmp_path / "profile") as browser, browser.on_phone():
        browser.open(Path("out/report.html").resolve().as_uri())
        opening = browser.evaluate("document.body.innerText").splitlines()[0]
        browser.of("details", "it.open = true")
        assert browser.unreadable() == []
        browser.of(".wide", "it.style.display = 'block'")
        assert browser.unreadable(), "the wide plots, shrunk to fit, should have been too small"
    last = [row for row in results()["rows"] if row["workload"] == results()["rows"][-1]["workload"]]
    assert f"{max(row['speedup']['value'] for row in last[1:]):.2f}x" in opening
    assert opening.endswith(".") and ". " not in opening


@pytest.mark.parametrize(
    ("speedup", "pattern"),
    [
        (Estimate(2, 1.5, 2.5), "With the draft, lookup, decoding was 2.00x as fast as plain: .* tokens a second"),
        (Estimate(0.5, None, None), "slower than plain, at 0.50x"),
        (Estimate(1.1, 0.9, 1.3), "1.10x .* within the margin of error"),
        (None, "No reply was long enough"),
    ],
)
def test_the_sentence_claims_no_more_than_was_measured(bench, monkeypatch, speedup, pattern):
    seen = []
    monkeypatch.setattr(report, "headline", seen.append)
    bench(files.prompts(), "-d", "lookup")
    rows = [dataclasses.replace(row, speedup=speedup) for row in seen[0].rows]
    assert re.search(pattern, headline(dataclasses.replace(seen[0], rows=rows)))
