"""The README and the manual say what the product does."""

import re
import shlex

import pytest

from tests.samples import CHECKOUT
from torchmemlint.cli import main

PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
TEXT = "".join(page.read_text("utf-8") for page in PAGES)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in [
        *PAGES,
        *CHECKOUT.glob("rules/*.md"),
        *CHECKOUT.glob("fixtures/*/*.md"),
        *CHECKOUT.glob("bench*/*.md"),
    ]:
        prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text("utf-8"))
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, name, anchor))
    for module in CHECKOUT.glob("torchmemlint/**/*.py"):
        named = re.findall(r"docs/[\w-]+\.md", module.read_text("utf-8"))
        broken += [(module.name, name) for name in named if not (CHECKOUT / name).exists()]
    assert broken == []


@pytest.mark.parametrize("name", main.list_commands(None))
def test_every_option_is_in_the_manual(name):
    options = [option for option in main.get_command(None, name).params if not getattr(option, "hidden", True)]
    assert [option.name for option in options if not any(flag in TEXT for flag in option.opts if "--" in flag)] == []


def test_every_command_shown_is_one_that_the_program_takes(workspace):
    shown = [
        shlex.split(line, comments=True) for line in re.findall(r"(?m)^(?:\$ )?torchmemlint ([a-z]+ [^\[\n]*)$", TEXT)
    ]
    assert len(shown) > 15
    for name, *arguments in shown:
        assert main.get_command(None, name).make_context(name, arguments).params


def test_the_readmes_demo_prints_what_it_shows(workspace):
    workspace.write("fixtures/demo/train.py", (CHECKOUT / "fixtures/demo/train.py").read_bytes())
    shown = re.search(r"(?s)```\n(fixtures/demo/train.py.*?)```", TEXT)[1]
    assert shown in workspace.run("check", "fixtures/demo").out
