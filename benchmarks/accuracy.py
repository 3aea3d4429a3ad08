"""Scores `check` on real code: how many known memory bugs it finds, and how many of its warnings are worth acting on.

The lists in benchmarks/lists/ name repositories and commits, and hold none of their code.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from benchmarks.releases import count_lines
from torchmemlint.engine.repeats import SAME_HERE

LISTS = Path(__file__).with_name("lists")
CLONES = Path.home() / ".cache" / "torchmemlint-benchmarks" / "{owner}+{name}"
SECONDS_FOR_A_BUG = 60
LABELS = ("useful", "trivial", "false")
CHECKED = ("*.py", "*.ipynb", "*requirements*.txt", "*pyproject.toml", "*setup.cfg", "*environment*.y*ml")


def read_list(folder: Path, name: str) -> list[dict[str, str]]:
    with (folder / f"{name}.tsv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def git(*arguments: object, given: bytes | None = None) -> bytes:
    done = subprocess.run(["git", *map(str, arguments)], input=given, capture_output=True)
    if done.returncode:
        raise SystemExit(f"git {' '.join(map(str, arguments))} failed:\n{done.stderr.decode(errors='replace')}")
    return done.stdout


@contextmanager
def checked_out(row: dict[str, str], options: argparse.Namespace) -> Iterator[Path]:
    """The files that `check` reads, at the row's commit, as a repository of their own."""
    owner, name = row["repo"].split("/")
    clone = Path(options.clones.format(owner=owner, name=name))
    if not clone.exists():
        git("clone", "--bare", options.remote.format(owner=owner, name=name), clone)
    if b"missing" in git("-C", clone, "cat-file", "--batch-check", given=row["commit"].encode()):
        # A clone lacks the commits that only a pull request has.
        git("-C", clone, "fetch", options.remote.format(owner=owner, name=name), row["commit"])
    listing = git("-C", clone, "ls-tree", "-r", "-z", row["commit"]).decode().split("\0")
    entries = [entry.partition("\t") for entry in listing if entry.startswith("100")]
    wanted = {path: about.split()[2] for about, _, path in entries if any(fnmatch(path, kind) for kind in CHECKED)}
    blobs = memoryview(git("-C", clone, "cat-file", "--batch", given="\n".join(wanted.values()).encode()))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, ".git").mkdir()
        for path in wanted:
            header = bytes(blobs[:100]).partition(b"\n")[0]
            blobs = blobs[len(header) + 1 :]
            if header.endswith(b"missing"):
                print(f"! {row['repo']}: the clone lacks {path}")
                continue
            size = int(header.split()[2])
            Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, path).write_bytes(blobs[:size])
            blobs = blobs[size + 1 :]
        yield Path(folder)


def check(tree: Path, paths: list[str], seconds: int | None = None) -> list[dict]:
    command = [sys.executable, "-m", "torchmemlint", "check", "--no-cache", "--format", "json", *paths]
    try:
        done = subprocess.run(command, cwd=tree, capture_output=True, encoding="utf-8", timeout=seconds)
    except subprocess.TimeoutExpired:
        print(f"! {' '.join(paths)}: no report within {seconds} s")
        return []
    if not done.stdout:
        raise SystemExit(f"torchmemlint failed:\n{done.stderr}")
    report = json.loads(done.stdout)
    for error in report["errors"]:
        print(f"! {error['path']}: {error['message']}")
    return report["findings"]


def share(part: int, whole: int) -> str:
    return f"{part} of {whole}" + (f" ({part / whole:.0%})" if whole else "")


def recall(options: argparse.Namespace) -> int:
    """A bug is found when a finding overlaps one of its places, at the commit before its fix."""
    bugs = [row for row in read_list(options.lists, "bugs") if row["set"] == options.set]
    found: Counter[str] = Counter()
    loud = 0
    for bug in bugs:
        places = [
            (path, *map(int, lines.split("-"))) for path, lines in (p.rsplit(":", 1) for p in bug["places"].split())
        ]
        with checked_out(bug, options) as tree:
            findings = check(tree, sorted({path for path, _, _ in places}), SECONDS_FOR_A_BUG)
        hits = {
            (each["code"], each["level"])
            for each in findings
            for path, first, last in places
            if each["path"] == path and first <= each["end_line"] and each["line"] <= last
        }
        found[bug["kind"]] += bool(hits)
        loud += any(level != "note" for _, level in hits)
        outcome = ", ".join(" ".join(hit) for hit in sorted(hits)) or "missed"
        print(f"{bug['repo']} {bug['commit'][:9]} {bug['places'].split()[0]}: {outcome}", flush=True)
    print()
    for kind, count in Counter(bug["kind"] for bug in bugs).most_common():
        print(f"{kind}: {share(found[kind], count)}")
    print(f"Found {share(found.total(), len(bugs))}; as an error or warning, {share(loud, len(bugs))}.")
    return 0


def usefulness(options: argparse.Namespace) -> int:
    """Exits with 1 if an error or warning has no label."""
    labels = {
        (row["repo"], row["path"], row["line"], row["code"]): row["label"] for row in read_list(options.lists, "labels")
    }
    if wrong := set(labels.values()).difference(LABELS):
        raise SystemExit(f"labels.tsv: {', '.join(sorted(wrong))} is not one of {', '.join(LABELS)}")
    tally: Counter[str] = Counter()
    lines = notes = listed = 0
    for row in (row for row in read_list(options.lists, "applications") if row["set"] == options.set):
        with checked_out(row, options) as tree:
            findings, lines = check(tree, ["."]), lines + count_lines(tree)
        for each in findings:
            line = f"{each['cell']}:{each['line']}" if each.get("cell") else str(each["line"])
            place = row["repo"], each["path"], line, each["code"]
            if each["level"] == "note":
                notes += 1
                listed += sum(step["message"] == SAME_HERE for step in each["flow"])
                continue
            tally[labels.get(place, "unlabelled")] += 1
            if place not in labels:
                print("?", *place, each["level"], each["message"], sep="\t", flush=True)
    print(f"\n{lines:,} lines; {notes} notes, or {notes * 100_000 / max(lines, 1):.0f} per 100,000 lines.")
    print(f"They list {listed} more places; with those, {(notes + listed) * 100_000 / max(lines, 1):.0f}.")
    for label in (*LABELS, "unlabelled"):
        print(f"{label}: {share(tally[label], tally.total())}")
    return int(tally["unlabelled"] > 0)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["recall", "usefulness"])
    parser.add_argument("--set", choices=["held-out", "development"], default="held-out")
    parser.add_argument("--clones", default=str(CLONES), help="where each clone is or will be; default: %(default)s")
    parser.add_argument("--remote", default="https://github.com/{owner}/{name}", help="default: %(default)s")
    parser.add_argument("--lists", type=Path, default=LISTS, help="default: %(default)s")
    options = parser.parse_args(arguments)
    return (recall if options.measure == "recall" else usefulness)(options)


if __name__ == "__main__":
    sys.exit(main())
