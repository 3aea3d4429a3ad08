"""The analysis agrees with the marks in fixtures/static, which its README describes."""

import ast
import functools
import re
import shutil
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import pytest

from torchmemlint.edits.splice import splice_module
from torchmemlint.engine.analysis import Analyzer
from torchmemlint.flow.interpreter.starts import Starts
from torchmemlint.model.catalog import all_rules
from torchmemlint.model.options import AnalysisOptions

FIXTURES = Path(__file__).parents[2] / "fixtures" / "static"
PROJECTS = sorted(path.parent.name for path in FIXTURES.glob("*/pyproject.toml"))
SAMPLES = sorted(path.name for path in FIXTURES.glob("*.py")) + PROJECTS

LEVEL = "(?:error|warning|note)"
EXPECT = re.compile(
    rf"EXPECT(?:\((?P<tag>\w+)\))?: (?P<code>TML\d{{3}}) (?P<levels>{LEVEL}(?:\|{LEVEL})*)(?: (?P<fix>safe|unsafe))?"
)
ALLOW = re.compile(r"ALLOW: (?P<code>TML\d{3})")
FLOW = re.compile(r"FLOW\((?P<tag>\w+)\)")
NEEDS_GRAPH = re.compile("NEEDS-GRAPH")
COMMENT_MARK = re.compile(r"# ((?:EXPECT|ALLOW|FLOW|NEEDS)[^#]*)")


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self):
        return f"{self.file}:{self.line}"


class Expectation(NamedTuple):
    place: Place
    code: str
    levels: str
    fix: str | None

    def __str__(self):
        return " ".join(filter(None, (self.code, self.levels, self.fix)))

    def is_met_by(self, finding):
        return finding.level in self.levels.split("|") and self.fix in (None, safety(finding))


class Marks:
    """A case is the expectations that share a tag, or one that has none."""

    def __init__(self, texts):
        self.cases = defaultdict(list)
        self.flows = defaultdict(set)
        self.allowed = set()
        self.needs_graph = set()
        for file, text in texts.items():
            for number, line in enumerate(text.split("\n"), 1):
                for mark in COMMENT_MARK.findall(line):
                    self._add(Place(file, number), mark.strip())

    def _add(self, place, mark):
        if match := EXPECT.fullmatch(mark):
            expectation = Expectation(place, match["code"], match["levels"], match["fix"])
            self.cases[match["tag"] or expectation].append(expectation)
            self.allowed.add((place, match["code"]))
        elif match := ALLOW.fullmatch(mark):
            self.allowed.add((place, match["code"]))
        elif match := FLOW.fullmatch(mark):
            self.flows[match["tag"]].add(place.file)
        elif NEEDS_GRAPH.fullmatch(mark):
            self.needs_graph.add(place)
        else:
            raise ValueError(f"{place}: not a mark: {mark}")


def read_sample(name):
    path = FIXTURES / name
    files = sorted(path.rglob("*.py")) if path.is_dir() else [path]
    return {file.relative_to(FIXTURES).as_posix(): file.read_text("utf-8") for file in files}


class Sample:
    """A fixture, copied to a repository of its own so that no other code counts as its caller."""

    def __init__(self, name, root):
        self.root = root
        self.texts = read_sample(name)
        self.marks = Marks(self.texts)
        (root / ".git").mkdir()
        (shutil.copytree if name in PROJECTS else shutil.copy)(FIXTURES / name, root / name)
        self.by_file = self.check(self.texts)
        self.findings = [finding for findings in self.by_file.values() for finding in findings]

    def check(self, files):
        analyzer = Analyzer(AnalysisOptions())
        return {file: analyzer.check(self.root / file, self.texts[file]).findings for file in files}

    def place(self, finding_or_step):
        return Place(Path(finding_or_step.path).relative_to(self.root).as_posix(), finding_or_step.line)

    def findings_at(self, case):
        places = {expectation.place for expectation in case}
        return [finding for finding in self.findings if self.place(finding) in places]

    def answers(self, case):
        """Each finding that has an expected place and code, with that expectation."""
        return [
            (expectation, finding)
            for expectation in case
            for finding in self.findings_at([expectation])
            if finding.code == expectation.code
        ]


def fixes(finding):
    return [fix for fix in (finding.fix, *finding.alternatives) if fix]


def safety(finding):
    if finding.fix is None:
        return None
    return "safe" if finding.fix.safe else "unsafe"


def describe(finding):
    return " ".join(filter(None, (finding.code, finding.level, safety(finding))))


def assert_none(problems):
    if problems:
        pytest.fail("\n".join(problems), pytrace=False)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    return functools.cache(lambda name: Sample(name, tmp_path_factory.mktemp("sample").resolve()))


@pytest.mark.parametrize("name", SAMPLES)
def test_marked_lines_are_reported(load, name):
    sample = load(name)
    problems = []
    for case in sample.marks.cases.values():
        answers = sample.answers(case)
        if not answers or not all(expectation.is_met_by(finding) for expectation, finding in answers):
            got = ", ".join(map(describe, sample.findings_at(case))) or "nothing"
            problems.append(f"{' or '.join(str(one.place) for one in case)}: expected {case[0]}, got {got}")
    assert_none(problems)


@pytest.mark.parametrize("name", SAMPLES)
def test_the_functions_that_are_skipped_hide_no_finding(load, name, monkeypatch):
    sample = load(name)
    monkeypatch.setattr(Starts, "_may_matter", lambda starts, site: True)
    unskipped = [finding for found in sample.check(sample.texts).values() for finding in found]
    assert unskipped == sample.findings


@pytest.mark.parametrize("name", SAMPLES)
def test_other_lines_get_a_note_at_most(load, name):
    sample = load(name)
    assert_none(
        [
            f"{sample.place(finding)}: expected a note at most, got {describe(finding)}: {finding.message}"
            for finding in sample.findings
            if finding.level != "note" and (sample.place(finding), finding.code) not in sample.marks.allowed
        ]
    )


@pytest.mark.parametrize("name", SAMPLES)
def test_no_safe_fix_touches_a_line_that_needs_its_graph(load, name):
    sample = load(name)
    assert_none(
        [
            f"{place}: expected no safe fix, got {describe(finding)}: {fix.description}"
            for finding in sample.findings
            for fix in fixes(finding)
            for place in sorted(sample.marks.needs_graph)
            if fix.safe
            and place.file == sample.place(finding).file
            and any(edit.line <= place.line <= edit.end_line for edit in fix.edits)
        ]
    )


@pytest.mark.parametrize("name", SAMPLES)
def test_every_fix_changes_the_program_and_compiles(load, name):
    sample = load(name)
    for file, findings in sample.by_file.items():
        text = sample.texts[file]
        for finding in findings:
            for fix in fixes(finding):
                label = f"{sample.place(finding)} after {fix.description}"
                fixed = ast.parse(splice_module(text.encode(), fix.edits), label)
                compile(fixed, label, "exec")
                assert ast.dump(fixed) != ast.dump(ast.parse(text)), label


@pytest.mark.parametrize("name", PROJECTS)
def test_a_file_alone_gets_what_it_gets_with_its_project(load, name):
    sample = load(name)
    alone = {file: sample.check([file])[file] for file in sample.texts}
    assert sample.by_file == alone
    assert sample.check(reversed(sample.texts)) == alone


@pytest.mark.parametrize("name", PROJECTS)
def test_a_flow_names_every_file_involved(load, name):
    sample = load(name)
    assert set(sample.marks.flows) <= set(sample.marks.cases)
    problems = []
    for tag, case in sample.marks.cases.items():
        involved = {expectation.place.file for expectation in case} | sample.marks.flows.get(tag, set())
        for _, finding in sample.answers(case):
            named = {sample.place(step).file for step in finding.flow}
            if len(involved) > 1 and not involved <= named:
                problems.append(f"{sample.place(finding)}: expected a flow through {sorted(involved - named)}")
    assert_none(problems)


def test_every_static_rule_has_a_case():
    cases = [case for name in SAMPLES for case in Marks(read_sample(name)).cases.values()]
    covered = {expectation.code for case in cases for expectation in case}
    assert covered == {rule.code for rule in all_rules() if "TML100" < rule.code < "TML900"}
