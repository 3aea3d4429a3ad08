"""Asks the judge for one edit, with no check in between, and runs programs before and after it."""

import contextlib
import io
import warnings
from pathlib import PurePath
from typing import NamedTuple

from torchmemlint.edits.remedies import Remedies
from torchmemlint.edits.splice import splice_module
from torchmemlint.edits.wish import Wish
from torchmemlint.model.findings import Finding

ADVICE = "The usual advice."


class Files:
    """A project's other files, by their module's name."""

    def __init__(self, texts):
        self.texts = texts

    def importers(self, path):
        stem = PurePath(path).stem
        spellings = f"import {stem}", f"from {stem} "
        return [(f"{name}.py", text) for name, text in self.texts.items() if any(s in text for s in spellings)]

    def imported(self, path, module):
        return (f"{module}.py", self.texts[module]) if module in self.texts else None


class Outcome(NamedTuple):
    source: str
    finding: Finding
    verdict: str
    edited: str | None
    """With the edit made, whatever the verdict."""

    @property
    def reason(self):
        return self.finding.fix.description if self.finding.fix else self.finding.advice


def wish(kind, marked, others=None, **options):
    """`marked` has the code to edit between « and »."""
    wished = Wish(kind, ((marked.index("«"), marked.index("»") - 1),), **options)
    source = marked.replace("«", "").replace("»", "")
    remedies = Remedies("job.py", source, Files(others or {}))
    finding = remedies.offer(Finding("TML101", "error", "", "job.py", 1, 1, 1, 1, advice=ADVICE), [wished])
    fix, offer = finding.fix or next(iter(finding.alternatives), None), remedies.judged(wished)
    verdict = "withheld" if fix is None else "safe" if fix.safe else "unsafe"
    return Outcome(source, finding, verdict, offer and splice_module(source.encode(), offer.edits).decode())


def printed(source):
    """What the program prints, up to and with the error that ends it."""
    with contextlib.redirect_stdout(io.StringIO()) as out, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            exec(compile(source, "job.py", "exec"), {"__name__": "__main__"})
        except Exception as error:
            print("raised", repr(error))
    return out.getvalue()
