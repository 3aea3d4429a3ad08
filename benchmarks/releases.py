"""The pinned PyPI releases that the benchmarks check. They are kept outside the repository."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

RELEASES = {
    "accelerate": "1.16.0",
    "deepspeed": "0.20.3",
    "lightning": "2.6.6",
    "peft": "0.22.0",
    "stable-baselines3": "2.9.2",
    "timm": "1.0.32",
    "torchmetrics": "1.9.0",
    "transformers": "5.17.0",
}


def add_downloads_option(parser: argparse.ArgumentParser) -> None:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torchmemlint-benchmarks"
    parser.add_argument(
        "--downloads", type=lambda text: Path(text).resolve(), default=default, help="default: %(default)s"
    )


def fetch(name: str, downloads: Path) -> Path:
    """The folder of the release's Python package, downloaded on first use."""
    root = downloads / f"{name}-{RELEASES[name]}"
    package = root / name.replace("-", "_")
    if root.exists():
        return package
    print(f"downloading {name} {RELEASES[name]}", file=sys.stderr)
    downloads.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=downloads) as folder:
        scratch = Path(folder)
        requirement = f"{name}=={RELEASES[name]}"
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", str(scratch / "archive")]
        subprocess.run([*pip, requirement], check=True)
        (archive,) = (scratch / "archive").iterdir()
        if archive.suffix == ".whl":
            unpacked = scratch / "wheel"
            shutil.unpack_archive(archive, unpacked, "zip")
        else:
            shutil.unpack_archive(archive, scratch / "sdist", filter="data")
            (unpacked,) = (scratch / "sdist").iterdir()
        copy_as_project(unpacked / package.name, scratch / "ready")
        (scratch / "ready").rename(root)
    return package


def copy_as_project(package: Path, root: Path) -> Path:
    """Copies a package's Python files into a project of its own, which no configuration above it can reach."""
    for source in python_files(package):
        target = root / source.relative_to(package.parent)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(source, target)
    (root / "pyproject.toml").write_text("[tool.torchmemlint]\n", encoding="utf-8")
    return root / package.name


def python_files(path: Path) -> list[Path]:
    return sorted(path.rglob("*.py")) if path.is_dir() else [path]


def count_lines(path: Path) -> int:
    return sum(file.read_bytes().count(b"\n") for file in python_files(path))
