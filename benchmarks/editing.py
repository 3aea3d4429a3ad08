"""Times the language server's answer to an edit in a large project, beside a warm `check` of the same file.

In each of the largest files that define a module and have a loop, each edit changes the longest function, and adds or
removes a function with a leak. It counts as answered when the right diagnostics of that version arrive.
"""

import argparse
import ast
import asyncio
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from lsprotocol import types
from pygls.lsp.client import LanguageClient

from benchmarks.releases import RELEASES, add_downloads_option, copy_as_project, count_lines, fetch, python_files

COMMAND = [sys.executable, "-m", "torchmemlint"]
LEAK = """

def fit_for_benchmark(loader):
    import torch

    model = torch.nn.Linear(8, 8)
    kept_for_benchmark = []
    for batch in loader:
        loss = model(batch).sum()
        loss.backward()
        kept_for_benchmark.append(loss)
"""


def with_longest_function_changed(text: str, version: int) -> str:
    functions = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef))
    first = max(functions, key=lambda function: function.end_lineno - function.lineno).body[0]
    lines = text.split("\n")
    lines.insert(first.end_lineno, f"{' ' * first.col_offset}edit_number = {version}")
    return "\n".join(lines)


class Editor:
    def __init__(self) -> None:
        self.client = LanguageClient("benchmark", "1")
        self._published: asyncio.Queue[types.PublishDiagnosticsParams] = asyncio.Queue()
        self.client.feature(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)(lambda params: self._published.put_nowait(params))

    async def show(self, file: Path, version: int) -> float:
        """Opens the file at version 0. Odd versions have the leak. Returns the seconds until the answer."""
        uri, leaks = file.as_uri(), version % 2 == 1
        text = with_longest_function_changed(file.read_text("utf-8"), version) + (LEAK if leaks else "")
        start = time.perf_counter()
        if version == 0:
            item = types.TextDocumentItem(uri, "python", version, text)
            self.client.text_document_did_open(types.DidOpenTextDocumentParams(item))
        else:
            document = types.VersionedTextDocumentIdentifier(version, uri)
            change = types.TextDocumentContentChangeWholeDocument(text)
            self.client.text_document_did_change(types.DidChangeTextDocumentParams(document, [change]))
        while (answer := await asyncio.wait_for(self._published.get(), 120)).uri != uri or answer.version != version:
            pass
        if any("kept_for_benchmark" in found.message for found in answer.diagnostics) != leaks:
            raise RuntimeError(f"wrong diagnostics for version {version} of {file}: {answer.diagnostics}")
        return time.perf_counter() - start


async def edit(root: Path, files: list[Path], edits: int) -> dict[Path, list[float]]:
    """For each file, the time to open it and then that of each edit."""
    editor = Editor()
    await editor.client.start_io(*COMMAND, "server")
    await editor.client.initialize_async(types.InitializeParams(types.ClientCapabilities(), root_uri=root.as_uri()))
    editor.client.initialized(types.InitializedParams())
    try:
        return {file: [await editor.show(file, version) for version in range(edits + 1)] for file in files}
    finally:
        await editor.client.shutdown_async(None)
        editor.client.exit(None)
        await editor.client.stop()


def check_once(root: Path, file: Path) -> float:
    """What an editor without a server would run."""
    text = file.read_bytes() + LEAK.encode()
    start = time.perf_counter()
    run = subprocess.run([*COMMAND, "check", "--stdin-filename", file], cwd=root, input=text, capture_output=True)
    if b"kept_for_benchmark" not in run.stdout:
        raise SystemExit(f"`check` missed the leak in {file}: {run.stderr.decode()}")
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", nargs="?", choices=RELEASES, default="timm")
    parser.add_argument("--files", type=int, default=10)
    parser.add_argument("--edits", type=int, default=6, help="in each file")
    add_downloads_option(parser)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder).resolve()
        package = copy_as_project(fetch(options.release, options.downloads), root)
        fitting = (
            file for file in python_files(package) if all(w in file.read_bytes() for w in (b"nn.Module", b" for "))
        )
        files = sorted(fitting, key=count_lines, reverse=True)[: options.files]
        times = asyncio.run(edit(root, files, options.edits))
        commands = statistics.median(check_once(root, file) for file in files)
        sizes = f"{count_lines(files[-1]):,} to {count_lines(files[0]):,}"
        print(f"{options.release}, {count_lines(package):,} lines; {len(files)} files of {sizes} lines")
    answers = [seconds for of_file in times.values() for seconds in of_file[1:]]
    median = statistics.median(answers)
    print(f"first file opened, with no cache: {times[files[0]][0]:.2f} s")
    print(f"each later file opened: median {statistics.median(times[file][0] for file in files[1:] or files):.2f} s")
    print(f"an edit: median {median:.2f} s, slowest of {len(answers)} {max(answers):.2f} s")
    print(f"`check --stdin-filename` / an edit: {commands:.2f} s / {median:.2f} s = {commands / median:.1f}x")


if __name__ == "__main__":
    main()
