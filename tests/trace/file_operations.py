"""Does seeded random things to the files in the folders 0, 1, ..., and prints all that it sees."""

import glob
import io
import os
import random
import shutil
import sys
from pathlib import Path

NAMES = ["a", "b", "new", "link", "d", "d/a", "d/new", "d/e", "d/e/a", "n", "n/a", "folder-link/a", "d/../b"]


def populate(folder):
    (folder / "d" / "e").mkdir(parents=True)
    for name in ("a", "b", "d/a", "d/e/a"):
        (folder / name).write_text(f"old {name}")
    (folder / "link").symlink_to("d/a")
    (folder / "folder-link").symlink_to("d")


def put(file, text):
    with file:
        return file.write(text), file.name


def put_raw(path, flags):
    descriptor = os.open(path, flags)
    os.write(descriptor, b"raw")
    os.close(descriptor)


OPERATIONS = {
    **{mode: lambda a, b, mode=mode: put(open(a, mode), b) for mode in ("w", "a", "x", "r+", "w+")},  # noqa: SIM115
    "FileIO": lambda a, b: put(io.FileIO(a, "w"), b.encode()),
    "os.open": lambda a, b: put_raw(a, os.O_WRONLY),
    "write_bytes": lambda a, b: Path(a).write_bytes(b.encode()),
    "touch": lambda a, b: Path(a).touch(),
    "truncate": lambda a, b: os.truncate(a, 2),
    "chmod": lambda a, b: os.path.isfile(a) and os.chmod(a, 0o640),
    "remove": lambda a, b: os.remove(a),
    "rmdir": lambda a, b: os.rmdir(a),
    "rmtree": lambda a, b: shutil.rmtree(a),
    "makedirs": lambda a, b: os.makedirs(a),
    "replace": os.replace,
    "rename": lambda a, b: Path(a).rename(b),
    "move": shutil.move,
    "copy": shutil.copy2,
    "copytree": lambda a, b: not b.startswith(("d", "n/", "f")) and shutil.copytree(a, b, dirs_exist_ok=True),
    "symlink": lambda a, b: "/" not in a + b and os.symlink(a, b),
}


def view():
    seen = []
    for folder, folders, files in os.walk("."):
        for path in (Path(folder, name) for name in folders + files):
            status = path.is_file() and (path.read_text(), path.stat().st_size, path.stat().st_mode)
            seen.append((str(path), path.is_symlink() and os.readlink(path), os.access(path, os.R_OK), status))
    return sorted(seen), sorted(os.listdir()), sorted(glob.glob("*/*"))


if __name__ == "__main__":
    root = os.getcwd()
    for seed in range(int(sys.argv[1])):
        os.chdir(os.path.join(root, str(seed)))
        choose = random.Random(seed).choice
        for _ in range(20):
            name, arguments = choose(list(OPERATIONS)), (choose(NAMES), choose(NAMES))
            try:
                result = OPERATIONS[name](*arguments)
            except OSError:
                result = "refused"
            print(seed, name, arguments, result, view())
