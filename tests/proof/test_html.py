"""The HTML report, as headless Chromium shows it."""

import os
import re
import shutil
from pathlib import Path

import pytest

from tests.proof.forked import found_for
from torchmemlint.proof.result import conclusion
from torchmemlint.reports.formats import render

MARKUP = "</style></title><img src=x onerror=alert(1)><script>alert(2)</script>"
LEAK = f"""
history = {{{MARKUP!r}: []}}
for step in range(20):
    descend(model(batch()).square().mean())
    history[{MARKUP!r}].append(model(batch()).mean())
"""


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if program is None and not os.environ.get("TORCHMEMLINT_REQUIRE_TOOLS"):
        pytest.skip("needs Chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        yield browser
        browser.close()


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a report offline, and fails if it asks for anything else or upsets the browser."""
    events, contexts = [], []

    def opened(html, **options):
        path = Path(tmp_path, "report.html")
        path.write_text(html, encoding="utf-8")
        contexts.append(browser.new_context(offline=True, **options))
        page = contexts[-1].new_page()
        page.on("request", lambda request: request.url == path.as_uri() or events.append(request.url))
        for kind in ("dialog", "console", "pageerror"):
            page.on(kind, lambda event: events.append(event))
        page.goto(path.as_uri())
        return page

    yield opened
    for context in contexts:
        context.close()
    assert events == []


def page_of(report, sources):
    return render(report, "html", sources=sources)


def test_before_and_after_are_drawn_to_one_scale(script, opened):
    report, sources = conclusion(found_for(script(LEAK)), written=False)
    page, fix = opened(page_of(report, sources)), report.trace["fix"]
    drawn, measured = [], []
    for figure, run in zip(page.locator("figure").all(), (fix["before"], fix["after"]), strict=True):
        for bar, row in zip(figure.locator(".step").all(), run["memory"], strict=True):
            drawn.append(bar.bounding_box()["height"])
            measured.append(row["peak"])
    assert drawn == pytest.approx([peak * max(drawn) / max(measured) for peak in measured], abs=1)
    assert page.locator("figure").first.locator("rect.retained").count() == 6
    assert {"parameters", "gradients", "activations", "retained"} <= set(page.locator(".legend li").all_inner_texts())
    assert "losses and parameters identical over 7 steps" in page.locator("#fixes").inner_text()
    assert ".mean().detach())" in page.locator("#fixes tr.added").first.inner_text()


def test_source_names_and_keys_stay_text(script, opened):
    name = "<b>&amp;\"'.py"
    page = opened(page_of(*conclusion(found_for(script(LEAK, name)), written=False)))
    assert page.locator("script, img, h1 b, .place b").count() == 0
    assert name in page.title()
    card = page.locator("#findings .card.error")
    assert name in card.locator("h3").inner_text()
    assert MARKUP[:20] in card.locator("dd").first.inner_text()
    assert MARKUP in card.locator("tr.primary").inner_text()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_is_legible_in_both_schemes_and_fits_a_phone(script, opened, scheme):
    html = page_of(*conclusion(found_for(script(LEAK)), written=False))
    page = opened(html, color_scheme=scheme, viewport={"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    pairs = page.evaluate("""() => [...document.querySelectorAll("main :not(svg, svg *)")].map(element => {
        let behind = element;
        while (getComputedStyle(behind).backgroundColor == "rgba(0, 0, 0, 0)") behind = behind.parentElement;
        return element.textContent ? [getComputedStyle(element).color, getComputedStyle(behind).backgroundColor] : null;
    }).filter(Boolean)""")
    for pair in {tuple(pair) for pair in pairs}:
        darker, lighter = sorted(map(luminance, pair))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, pair
    assert (luminance(pairs[0][1]) < 0.5) == (scheme == "dark")


def luminance(color):
    channels = [int(value) / 255 for value in re.findall(r"\d+", color)[:3]]
    linear = [value / 12.92 if value <= 0.04045 else ((value + 0.055) / 1.055) ** 2.4 for value in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


def test_check_has_findings_and_errors_but_no_chart(script, workspace, opened):
    script(LEAK)
    workspace.write("broken.py", "def (")
    result = workspace.run("check", "--format", "html")
    page = opened(result.out)
    assert result.code == 2
    assert "broken.py" in page.locator(".banner.error").inner_text()
    assert "TML101 graph-in-container" in page.locator("#findings").inner_text()
    assert page.locator("svg").count() == 0


def test_a_gpu_capture_shows_reserved_memory_and_varying_batches_are_not_growth(workspace, opened):
    capture = Path(__file__).parents[2] / "fixtures" / "captures" / "variable_lengths.json"
    page = opened(workspace.run("report", "--format", "html", capture).out)
    assert page.locator("rect.reserved").count() == page.locator(".step").count() > 0
    assert page.locator("rect.optimizer").count() == page.locator(".step").count()
    assert "grows" not in page.locator("figcaption").inner_text()


def test_modules_are_drawn_to_one_scale_beside_the_remedy(script, opened):
    path = script(f"""
        blocks = [nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.GELU(), nn.GELU()) for _ in range(6)]
        model = nn.Sequential()
        model.add_module({MARKUP.replace(".", "")!r}, nn.Sequential(*blocks))
        model.add_module("head", nn.Linear(64, 512))
        for _ in range(2):
            descend(model(batch()).mean())
    """)
    report, sources = conclusion(found_for(path, budget=1_500_000), written=False)
    assert report.trace["fix"]["files"], report.trace["fit"]
    page = opened(page_of(report, sources))
    modules, rows = report.trace["fit"]["modules"], page.locator("#modules tr:has(svg)")
    assert rows.count() == len(modules) >= 2
    assert rows.first.locator("code").inner_text() == MARKUP.replace(".", "")
    drawn = [
        rows.nth(row).locator(f"rect.{part}").bounding_box()["width"]
        for row, part in enumerate(["activations", "parameters"])
    ]
    assert drawn[0] / drawn[1] == pytest.approx(modules[0]["activations"] / modules[1]["parameters"], rel=0.02)
    assert "over the budget of 1.4 MiB" in page.locator("#fit h2").inner_text()
    assert "checkpoint" in page.locator("#fit .card.good tr.added").last.inner_text()
