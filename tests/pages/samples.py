"""The rule pages' examples and the runnable fixtures, as source text."""

import json
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "fixtures" / "runnable"
TRUTH = json.loads((FIXTURES / "truth.json").read_text(encoding="utf-8"))
PAGES = {path.name[:6]: path for path in sorted((ROOT / "rules").glob("TML*.md"))}


def sections(code):
    _, *parts = re.split(r"^## (.+)\n", PAGES[code].read_text(encoding="utf-8"), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def python_blocks(text):
    return re.findall(r"^```python\n(.*?)^```$", text, flags=re.MULTILINE | re.DOTALL)


def example(code, heading):
    (block,) = python_blocks(sections(code)[heading])
    return block


def fixture(name):
    return (FIXTURES / name).read_text(encoding="utf-8")


def marked_lines(name):
    return {number for number, line in enumerate(fixture(name).splitlines(), 1) if "# EXPECT: " in line}
