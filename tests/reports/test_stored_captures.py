"""Most of the captures in fixtures/captures were written by the first release. All must keep opening whole."""

import json
from pathlib import Path

import msgspec
import pytest

from torchmemlint.evidence.capture import load

CAPTURES = sorted((Path(__file__).parents[2] / "fixtures" / "captures").rglob("*.json"))
OPEN_TABLES = {"sources", "ran", "repeated", "collected", "parts", "fingerprint", "details", "observed"}


def lost(stored, decoded, where="$"):
    if isinstance(stored, dict):
        return [path for key in stored for path in lost(stored[key], decoded.get(key, ...), f"{where}.{key}")]
    if isinstance(stored, list):
        return [path for pair in zip(stored, decoded, strict=True) for path in lost(*pair, f"{where}[]")]
    return [] if stored == decoded else [where]


def with_unknown_keys(value, key=None):
    if isinstance(value, dict) and key not in OPEN_TABLES:
        return {"from_a_later_release": [{"x": 1}], **{k: with_unknown_keys(v, k) for k, v in value.items()}}
    return [with_unknown_keys(item) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("path", CAPTURES, ids=lambda path: path.stem)
def test_nothing_is_lost_and_unknown_keys_are_ignored(path, tmp_path):
    stored = json.loads(path.read_text())
    decoded = msgspec.to_builtins(load([str(path)]))
    assert lost(stored, decoded) == []
    (tmp_path / "later.json").write_text(json.dumps(with_unknown_keys(stored)))
    assert msgspec.to_builtins(load([str(tmp_path / "later.json")])) == decoded


def test_a_wrong_value_is_named(workspace):
    stored = json.loads(CAPTURES[0].read_text())
    stored["processes"][0]["counts"]["forward"] = "many"
    workspace.write("run.json", json.dumps(stored))
    result = workspace.run("report", "run.json")
    assert (result.code, "$.processes[0].counts.forward" in result.err) == (2, True)
