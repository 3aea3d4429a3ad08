"""What `torchmemlint trace` costs.

    python benchmarks/trace_overhead.py [--rounds 3] [steps | holder]

`steps` trains a Hugging Face decoder of 1.1B parameters, untraced and traced; without a GPU it uses a tiny one. The
script times its own steps, so the tracer's pauses between steps, in which it finds the holders, are given apart.

`holder` gives those pauses for a leak in a process of five million Python objects.
"""

from __future__ import annotations

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

WARMUP, STEPS = 2, 5

TRAINING = """
import sys, time
import torch
from transformers import LlamaConfig, LlamaForCausalLM

cuda = torch.cuda.is_available()
device, width, layers, length = ("cuda", 2048, 22, 1024) if cuda else ("cpu", 128, 2, 64)
sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_hidden_layers": layers}
with torch.device(device):
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=4))
optimizer = torch.optim.AdamW(model.parameters())
print(sum(p.numel() for p in model.parameters()), torch.cuda.get_device_name() if cuda else "CPU", flush=True)
for step in range(int(sys.argv[1])):
    started = time.perf_counter()
    tokens = torch.randint(32000, (int(sys.argv[2]), length), device=device)
    optimizer.zero_grad()
    with torch.autocast(device, torch.bfloat16, enabled=cuda):
        loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    loss.item()
    print(time.perf_counter() - started, flush=True)
"""

CROWDED = """
import colorsys, torch

class Row:
    def __init__(self, number):
        self.tags = [number]

rows = %s
model, kept = torch.nn.Linear(256, 256), []
colorsys.kept = []
for step in range(50):
    %s.append(model(torch.ones(64, 256)))
"""
CROWDS = {
    "in one list": "[Row(number) for number in range(2_500_000)]",
    "in nested groups": "[[[Row(c) for c in range(125)] for b in range(200)] for a in range(100)]",
}


def run(script: Path, traced: bool, *arguments: object) -> tuple[list[str], Any]:
    report = script.with_suffix(".json")
    tracer = ["-m", "torchmemlint", "trace", "--format", "json", "--exit-zero", "--output", str(report)]
    command = [sys.executable, *tracer * traced, str(script), *map(str, arguments)]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    return lines, json.loads(report.read_text()) if traced else None


def steps(script: Path, rounds: int) -> None:
    script.write_text(TRAINING)
    for batch in (8, 1):  # With the second, the GPU waits for Python, and the tracer's cost shows in full.
        runs = [[run(script, traced, WARMUP + STEPS, batch) for traced in (False, True)] for _ in range(rounds)]
        untraced, traced = (
            [[float(seconds) * 1000 for seconds in lines[1 + WARMUP :]] for lines, _ in side]
            for side in zip(*runs, strict=True)
        )
        plain, slowed = (statistics.median(itertools.chain(*side)) for side in (untraced, traced))
        parameters, device = runs[0][0][0][0].split(" ", 1)
        pauses = statistics.median(report["trace"]["tracer_seconds"] for _, (_, report) in runs)
        print(
            f"{int(parameters) / 1e6:,.0f}M parameters, batch {batch}, {device}: {plain:.1f} ms a step "
            f"untraced, {slowed:.1f} ms traced ({slowed / plain:.2f}x); {pauses:.2f} s of pauses in all"
        )
        # On a shared host, two untraced runs can differ by more than tracing costs.
        for name, side in (("untraced", untraced), ("traced", traced)):
            medians = ", ".join(f"{statistics.median(times):.1f}" for times in side)
            print(f"    {name}, by round: {medians}; fastest step {min(map(min, side)):.1f}")


def holder(script: Path, rounds: int) -> None:
    for crowd, rows in CROWDS.items():
        for store in ("kept", "colorsys.kept"):
            script.write_text(CROWDED % (rows, store))
            reports = [run(script, True)[1] for _ in range(rounds)]
            named = {finding["evidence"]["holder"] for finding in reports[0]["findings"]} - {None}
            pauses = statistics.median(report["trace"]["tracer_seconds"] for report in reports)
            print(f"5,000,000 objects {crowd}, a leak in {store}: named {sorted(named)} in {pauses:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("part", nargs="?", choices=["steps", "holder"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for part in (steps, holder):
            if options.part in (None, part.__name__):
                part(Path(folder, "train.py"), options.rounds)


if __name__ == "__main__":
    main()
