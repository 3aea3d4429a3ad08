"""`check` agrees with the pages and the fixtures, and its safe fixes change no result."""

import re

import pytest

from tests.pages import measure
from tests.pages.checking import check, with_safe_fixes
from tests.pages.samples import PAGES, TRUTH, example, fixture, marked_lines, sections

STATIC = [code for code in PAGES if not code.startswith("TML9")]


def above_note(findings):
    return [(each["code"], each["line"], each["message"]) for each in findings if each["level"] != "note"]


@pytest.mark.parametrize("code", STATIC)
def test_bad_example_is_flagged_at_a_level_that_its_page_lists(code):
    levels = {each["level"] for each in check(example(code, "Bad")) if each["code"] == code}
    assert levels
    assert levels <= set(re.findall(r"`(error|warning|note)`", sections(code)["Levels"]))


@pytest.mark.parametrize("code", PAGES)
def test_good_example_gets_no_warning(code):
    findings = check(example(code, "Good"))
    assert above_note(findings) == []
    assert code not in {each["code"] for each in findings}


@pytest.mark.parametrize("name", [name for name, truth in TRUTH.items() if truth["code"] in STATIC])
def test_leaking_fixture_is_flagged_at_a_marked_line(name):
    lines = {each["line"] for each in check(fixture(name)) if each["code"] == TRUTH[name]["code"]}
    assert lines & marked_lines(name)


@pytest.mark.parametrize("name", [name for name, truth in TRUTH.items() if truth["code"] is None])
def test_clean_fixture_gets_no_warning(name):
    assert above_note(check(fixture(name))) == []


def test_safe_fixes_change_no_loss_and_no_parameter():
    sources = {name: fixture(name) for name in TRUTH}
    sources |= {code: "import torch\ntorch.manual_seed(0)\n" + example(code, "Bad") for code in STATIC}
    edited = []
    for name, source in sources.items():
        fixed = with_safe_fixes(source)
        if fixed != source:
            edited.append(name)
            assert measure.outcome(fixed) == measure.outcome(source), name
    assert len(edited) >= 10, edited


def test_the_comparison_notices_a_detach_that_changes_training():
    source = fixture("clean_feature_matching_hook.py")
    before = measure.outcome(source)
    after = measure.outcome(source.replace("append(output)", "append(output.detach())"))
    assert measure.outcome(source) == before
    assert after.losses != before.losses
    assert after.parameters != before.parameters
