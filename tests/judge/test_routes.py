"""The judge against the real torch, on generated routes. `ROUTES=5000` tries more."""

import os
from collections import Counter

from tests.judge.routes import route
from tests.judge.wishing import printed, wish


def test_no_offered_detach_changes_a_result_and_plain_routes_are_safe():
    count, tally, problems = int(os.environ.get("ROUTES", "300")), Counter(), []
    for seed in range(count):
        marked, is_plain = route(seed)
        outcome = wish("detach", marked)
        before = printed(outcome.source)
        assert "raised" not in before, f"{outcome.source}\n{before}"
        matters = printed(outcome.edited) != before
        tally[outcome.verdict, matters] += 1
        if (matters and outcome.verdict != "withheld") or (is_plain and outcome.verdict != "safe"):
            problems.append(f"seed {seed} is {outcome.verdict}: {outcome.reason}")
    print(tally)
    assert problems == []
    assert min(tally["withheld", True], tally["safe", False]) > count / 8
