"""Checks pinned releases of well-known libraries, and shows how the findings differ from the reviewed list.

Exits with 1 if they differ, if an error or warning has no verdict, or if a file could not be checked.
"""

import argparse
import csv
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from benchmarks.releases import RELEASES, add_downloads_option, count_lines, fetch, python_files

REVIEWED = Path(__file__).with_name("reviewed.csv")
VERDICTS = ("true", "false", "unreviewed")


class Place(NamedTuple):
    release: str
    path: str
    line: int
    column: int
    code: str
    level: str

    def __str__(self) -> str:
        return f"{self.path}:{self.line}:{self.column} {self.code} {self.level}"


def read_reviewed(path: Path) -> dict[Place, str]:
    if not path.exists():
        return {}
    reviewed = {}
    with path.open(newline="", encoding="utf-8") as file:
        for number, row in enumerate(list(csv.reader(file))[1:], 2):
            if len(row) != 7 or row[6] not in VERDICTS or not (row[2].isdigit() and row[3].isdigit()):
                raise SystemExit(f"{path}:{number}: expected {','.join(Place._fields)} and one of {VERDICTS}")
            reviewed[Place(row[0], row[1], int(row[2]), int(row[3]), row[4], row[5])] = row[6]
    return reviewed


def write_reviewed(path: Path, reviewed: dict[Place, str]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*Place._fields, "verdict"])
        writer.writerows([*place, verdict] for place, verdict in sorted(reviewed.items()))


def check(name: str, package: Path) -> tuple[dict[Place, str], list[str]]:
    """Each finding's message, and whatever kept the check from being complete."""
    command = [sys.executable, "-m", "torchmemlint", "check", "--no-cache", "--format", "json", package.name]
    done = subprocess.run(command, cwd=package.parent, capture_output=True, encoding="utf-8")
    if not done.stdout:
        raise SystemExit(f"torchmemlint failed on {name}:\n{done.stderr}")
    report = json.loads(done.stdout)
    problems = [f"{error['path']}: {error['message']}" for error in report["errors"]]
    checked, present = report["summary"]["files_checked"], len(python_files(package))
    if checked != present:
        problems.append(f"{name}: checked {checked} of {present} files")
    return {
        Place(name, *(each[key] for key in Place._fields[1:])): each["message"] for each in report["findings"]
    }, problems


def table_row(name: str, lines: int, verdicts: dict[Place, str]) -> str:
    loud = Counter(verdict for place, verdict in verdicts.items() if place.level != "note")
    notes = len(verdicts) - loud.total()
    rates = (f"{count} ({count * 100_000 / lines:.1f})" for count in (loud.total(), notes))
    return "| " + " | ".join([name, f"{lines:,}", *rates, *(str(loud[verdict]) for verdict in VERDICTS)]) + " |"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", nargs="*", metavar="RELEASE", help=f"default: all of {', '.join(RELEASES)}")
    parser.add_argument("--update", action="store_true", help="rewrite the list, keeping the verdicts that still apply")
    parser.add_argument("--reviewed", type=Path, default=REVIEWED, help="default: %(default)s")
    add_downloads_option(parser)
    options = parser.parse_args(arguments)
    names = options.releases or list(RELEASES)
    if unknown := set(names) - RELEASES.keys():
        parser.error(f"unknown release: {', '.join(sorted(unknown))}")

    reviewed = read_reviewed(options.reviewed)
    found: dict[Place, str] = {}
    problems, lines = [], {}
    for name in names:
        package = fetch(name, options.downloads)
        messages, failures = check(name, package)
        found |= messages
        problems += failures
        lines[name] = count_lines(package)

    gone = {place for place in reviewed if place.release in names and place not in found}
    new = found.keys() - reviewed.keys()
    verdicts = {place: reviewed.get(place, "unreviewed") for place in found}
    unjudged = {place for place, verdict in verdicts.items() if verdict == "unreviewed" and place.level != "note"}
    for place in sorted(gone | new | unjudged):
        if place in gone:
            print(f"- {place} (was {reviewed[place]})")
        else:
            print(f"{'+' if place in new else '?'} {place} {found[place]}")
    for problem in problems:
        print(f"! {problem}")

    print("\n| Release | Lines | Errors and warnings (per 100,000) | Notes (per 100,000) | True | False | Unreviewed |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in names:
        own = {place: verdict for place, verdict in verdicts.items() if place.release == name}
        print(table_row(f"{name} {RELEASES[name]}", lines[name], own))
    print(table_row("all", sum(lines.values()), verdicts))

    if options.update and problems:
        print("not updated: a file that was not checked would lose its verdicts", file=sys.stderr)
    elif options.update:
        others = {place: verdict for place, verdict in reviewed.items() if place.release not in names}
        write_reviewed(options.reviewed, others | verdicts)
        return 0
    return int(bool(problems or gone or new or unjudged))


if __name__ == "__main__":
    sys.exit(main())
