"""Whatever is wrong with a capture, `report` shows it or says that it is damaged."""

import json
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

CAPTURES = sorted((Path(__file__).parents[2] / "fixtures" / "captures").rglob("*.json"))
REMOVED = object()
STRANGERS = [REMOVED, None, True, 0, -1, 2**70, 1.5, float("nan"), float("inf"), "", "x", "\ud800", [], [None], {}]


@st.composite
def damaged(draw):
    capture = json.loads(draw(st.sampled_from(CAPTURES)).read_text(encoding="utf-8"))
    parent, key = capture, draw(st.sampled_from(["run", "static", "static_errors", "sources", *["processes"] * 4]))
    for _ in range(draw(st.integers(0, 7))):
        child = parent[key]
        if isinstance(child, dict | list) and child:
            parent, key = child, draw(st.sampled_from(list(child) if isinstance(child, dict) else range(len(child))))
    parent[key] = draw(st.sampled_from(STRANGERS))
    if parent[key] is REMOVED:
        del parent[key]
    return json.dumps(capture)


@settings(max_examples=3 * settings.default.max_examples)
@given(text=damaged(), form=st.sampled_from(["text", "concise", "json", "sarif", "github", "html"]))
def test_a_fuzzed_capture_is_shown_or_refused_by_name(workspace, text, form):
    workspace.write("run.json", text)
    result = workspace.run("report", "--format", form, "run.json")
    assert "Traceback" not in result.err, result.err
    assert result.out or (result.code == 2 and "run.json" in result.err)
