"""Static findings against a run. The findings are given, so that these tests do not depend on the rules."""

from dataclasses import replace

import pytest
from msgspec import structs

from tests.trace.running import BATCH
from torchmemlint.evidence.report import build_report
from torchmemlint.model.findings import Finding, FlowStep

WEIGHTS = 2 * (128 * 128 + 128) * 4


def judged(result, code, text, flow=None, level="error"):
    """Judges a finding on the line that has `text`. Returns it, and the other findings."""
    lines = result.capture.sources["train.py"].splitlines()

    def number(text):
        return next(index for index, line in enumerate(lines, 1) if text in line)

    finding = Finding(code, level, "Given.", "train.py", number(text), 1, number(text), 2)
    if flow:
        finding = replace(finding, flow=(FlowStep("train.py", number(flow), "here"),))
    findings = build_report(structs.replace(result.capture, static=[finding])).findings
    (given,) = (found for found in findings if found.code == code)
    return given, [found for found in findings if found is not given]


METER = """
    class Meter:
        total = 0
        def update(self, value):
            self.total = self.total + value
    meter, log, checkpoints = Meter(), [], []
    for i in range(20):
        out = model(batch())
        meter.update(
            out.mean()
        )
        log.append(out.mean().item())
        if i == 0:
            checkpoints.append(out.sum())
        if i > 100:
            log.append(out)
"""


def test_the_three_verdicts(traced):
    result = traced(METER)
    for text, flow in (
        ("meter.update(", None),
        ("out.mean()", None),
        ("self.total =", None),
        ("total = 0", "self.tot"),
    ):
        finding, others = judged(result, "TML102", text, flow, level="note")
        assert (finding.evidence.verdict, finding.level, others) == ("confirmed", "error", [])
        assert finding.evidence.bytes_per_step == pytest.approx(2 * BATCH, rel=0.02)
        assert finding.evidence.ranks == (0,)

    finding, others = judged(result, "TML101", "log.append(out.mean", flow="out = model")
    assert (finding.evidence.verdict, finding.level) == ("not-observed", "note")
    assert [other.code for other in others] == ["TML901"]

    finding, _ = judged(result, "TML101", "log.append(out)")
    assert (finding.evidence.verdict, finding.level) == ("not-run", "error")

    finding, _ = judged(result, "TML303", "checkpoints.append")
    assert (finding.evidence.verdict, finding.level) == ("not-run", "error")


def test_a_constant_is_confirmed_as_no_more_than_a_warning(traced):
    result = traced("""
        for i in range(20):
            model.last = model(batch()).mean()
    """)
    finding, others = judged(result, "TML101", "model.last")
    evidence = finding.evidence
    assert (finding.level, evidence.holder, evidence.bytes_per_step, others) == ("warning", "model.last", 0, [])
    assert evidence.bytes_held == 2 * BATCH


def test_missing_no_grad(traced):
    result = traced("""
        for i in range(20):
            descend(model(batch()).mean())
            scores = model(batch())
            with torch.no_grad():
                quiet = model(batch())
    """)
    evidence = judged(result, "TML104", "scores =")[0].evidence
    assert (evidence.verdict, evidence.holder, evidence.bytes_held) == ("confirmed", "scores", 2 * BATCH)
    for text in ("descend(model", "quiet ="):
        assert judged(result, "TML104", text)[0].evidence.verdict == "not-observed"


def test_a_data_assignment_says_what_it_freed_and_what_holds_the_rest(traced):
    result = traced("""
        layer = model[2]
        for i in range(20):
            layer.weight.data = batch()
            out = model(batch())
            layer.weight.data = torch.empty(0)  # with a graph
            del out
            layer.weight.data = batch() + 1
            layer.weight.data = torch.empty(1)  # without
    """)
    evidence = judged(result, "TML301", "with a graph")[0].evidence
    assert (evidence.verdict, evidence.holder, evidence.bytes_held) == ("confirmed", "out", BATCH)
    assert evidence.details == {"bytes_freed": 0, "held_by_graph": True}
    evidence = judged(result, "TML301", "without")[0].evidence
    assert (evidence.verdict, evidence.details["bytes_freed"]) == ("not-observed", BATCH)


@pytest.mark.parametrize(("to_none", "verdict", "kept"), [(False, "confirmed", WEIGHTS), (True, "not-observed", 0)])
def test_gradient_bytes(traced, to_none, verdict, kept):
    result = traced(f"""
        for i in range(20):
            model.zero_grad(set_to_none={to_none})
            sum([model(batch()) for _ in range(20)]).mean().backward()
    """)
    for code, text in (("TML401", "set_to_none"), ("TML402", "mean().backward")):
        evidence = judged(result, code, text)[0].evidence
        assert (evidence.verdict, evidence.bytes_held) == (verdict, kept)


def test_the_share_of_a_step_that_a_flush_takes(traced):
    result = traced("""
        import time, types
        cache = types.SimpleNamespace(collect=lambda: time.sleep(0.1))
        for i in range(20):
            model(batch())
            time.sleep(0.1)
            cache.collect()
            torch.cuda.empty_cache()
    """)
    assert judged(result, "TML403", "cache.collect")[0].evidence.details["share_of_step"] == pytest.approx(0.5, abs=0.2)
    assert "only a GPU has a cache" in judged(result, "TML403", "empty_cache")[0].evidence.summary


def test_growth_can_be_suppressed_by_comment(traced):
    body = "kept = []\nfor i in range(20):\n    kept.append(model(batch()))  {}\n"
    assert [finding.code for finding in traced(body.format("")).alone] == ["TML901"]
    assert traced(body.format("# noqa: TML901")).alone == []
    assert [finding.level for finding in traced(body.format("# noqa: TML101")).alone] == ["note"]


def test_the_peak_is_split_and_advice_is_ranked(traced):
    result = traced("""
        optimizer = torch.optim.Adam(model.parameters())
        def step():
            x = batch(2048)
            for _ in range(8):
                x = model(x)
            loss = x.mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        for i in range(20):
            step()
    """)
    peak = result.trace["peak"]
    assert sum(peak["parts"].values()) == peak["bytes"]
    assert peak["parts"]["parameters"] == WEIGHTS
    assert peak["parts"]["optimizer"] == pytest.approx(2 * WEIGHTS, abs=64)
    assert peak["parts"]["activations"] == pytest.approx(17 * 16 * BATCH, rel=0.07)
    assert result.capture.sources["train.py"].splitlines()[peak["lines"][0]["line"] - 1].strip() == "x = model(x)"
    assert result.trace["advice"][0]["kind"] == "checkpoint-activations"


@pytest.mark.parametrize(("rows", "width", "is_in_the_step"), [(2048, 128, False), (1, 4096, True)])
def test_a_closure_is_no_part_of_the_optimizer_s_step(traced, rows, width, is_in_the_step):
    result = traced(f"""
        model = nn.Linear(128, {width})
        optimizer = torch.optim.Adam(model.parameters())
        def closure():
            model.zero_grad()
            out = model(batch({rows}))
            out.detach().repeat(8, 1)
            out.mean().backward()
        for i in range(20):
            optimizer.step(closure)
    """)
    assert (result.trace["peak"]["phase"] == "optimizer") == is_in_the_step
    assert ("fused" in str(result.trace["advice"])) == is_in_the_step


def test_late_zero_grad_is_advised_against(traced):
    result = traced("""
        for i in range(20):
            model(batch()).repeat(8, 1)
            model.zero_grad()
            model(batch(1)).mean().backward()
    """)
    assert {item["kind"]: item["bytes"] for item in result.trace["advice"]}["free-gradients"] == WEIGHTS


def test_a_failed_host_allocation_that_the_program_survives(traced):
    result = traced("""
        for i in range(20):
            try:
                torch.empty(1 << 60 if i == 3 else 1, dtype=torch.uint8)
            except RuntimeError:
                pass
            descend(model(batch()).mean())
    """)
    (finding,) = result.alone
    assert (finding.code, finding.level, finding.evidence.details["requested"]) == ("TML904", "note", 1 << 60)
    assert finding.evidence.details["parts"]["parameters"] == WEIGHTS


def test_a_retry_that_fails_inside_the_handler(traced):
    result = traced("""
        def attempt(rows):
            out = model(batch(rows))
            torch.empty(1 << 60, dtype=torch.uint8)
        try:
            attempt(4096)
        except RuntimeError:
            try:
                attempt(128)
            except RuntimeError:
                pass
    """)
    finding, (failure,) = judged(result, "TML306", "attempt(128)")
    assert finding.evidence.bytes_held == 3 * 32 * BATCH
    assert (failure.level, "inside the handler" in failure.evidence.summary) == ("error", True)


def test_a_rule_with_no_measurement_is_not_cleared_and_a_bare_zero_grad_is(traced):
    result = traced("for i in range(20):\n    descend(model(batch()).mean())\nmodel.zero_grad( )\n")
    finding, _ = judged(result, "TML399", "descend(model")
    assert (finding.evidence.verdict, finding.level) == ("not-run", "error")
    finding, _ = judged(result, "TML401", "zero_grad( )")
    assert (finding.evidence.verdict, finding.level) == ("not-observed", "note")


def test_a_holder_that_grows_is_not_called_dead_or_flat(traced):
    result = traced("weights = {}\nfor i in range(20):\n    weights[i] = model(batch()).detach()\n")
    finding, others = judged(result, "TML308", "weights[i]", level="note")
    assert (finding.evidence.verdict, [other.code for other in others]) == ("not-observed", ["TML901"])
    finding, _ = judged(result, "TML305", "weights[i]", level="note")
    assert (finding.evidence.verdict, "does not grow" in finding.evidence.summary) == ("confirmed", False)


def test_an_idle_model_is_not_refuted_where_no_step_was_measured(traced):
    loop = "for i in range(20):\n    model(batch()).sum().backward()\n"
    result = traced(f"first = torch.nn.Linear(2, 2)\n{loop}second = torch.nn.Linear(2, 2)\n")
    verdicts = [judged(result, "TML308", "first =", flow)[0].evidence.verdict for flow in (".sum()", "second =")]
    assert verdicts == ["not-observed", "not-run"]
