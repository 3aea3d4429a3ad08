"""What `torchmemlint trace` costs on a transformer of about 100M parameters.

    python benchmarks/trace_overhead.py [--rounds 5]

Each round runs the same training script untraced and traced. The script times its own steps, so the tracer's pauses
between steps, in which it finds the holders, are given apart. Without a GPU it uses a small model on the CPU.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

WARMUP, STEPS = 2, 5

TRAINING = """
import sys, time
import torch
from torch import nn

cuda = torch.cuda.is_available()
device, width, layers, length = ("cuda", 768, 12, 512) if cuda else ("cpu", 128, 4, 64)
torch.set_float32_matmul_precision("high")
layer = nn.TransformerEncoderLayer(width, width // 64, 4 * width, dropout=0.0, batch_first=True)
model = nn.Sequential(nn.Embedding(8192, width), nn.TransformerEncoder(layer, layers), nn.Linear(width, 8192))
model.to(device)
optimizer = torch.optim.AdamW(model.parameters())
print(sum(p.numel() for p in model.parameters()), torch.cuda.get_device_name() if cuda else "CPU", flush=True)
kept = []
for step in range(int(sys.argv[1])):
    started = time.perf_counter()
    tokens = torch.randint(8192, (8, length), device=device)
    optimizer.zero_grad()
    logits = model(tokens)
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())
    loss.backward()
    optimizer.step()
    if "--leak" in sys.argv:
        kept.append(logits.square().mean())
    loss.item()
    print(time.perf_counter() - started, flush=True)
"""


def run(script: Path, traced: bool, arguments: list[str]) -> tuple[str, float, float]:
    """The model and device, the median step after the warm-up, and the tracer's pauses in all."""
    report = script.with_suffix(".json")
    tracer = ["-m", "torchmemlint", "trace", "--format", "json", "--exit-zero", "--output", str(report)]
    command = [sys.executable, *tracer * traced, str(script), str(WARMUP + STEPS), *arguments]
    title, *times = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    pauses = json.loads(report.read_text())["trace"]["tracer_seconds"] if traced else 0.0
    return title, statistics.median(map(float, times[WARMUP:])), pauses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        script.write_text(TRAINING)
        for name, arguments in (("clean", []), ("leaking", ["--leak"])):
            pairs = [(run(script, False, arguments), run(script, True, arguments)) for _ in range(rounds)]
            parameters, device = pairs[0][0][0].split(" ", 1)
            plain = statistics.median(untraced[1] for untraced, _ in pairs)
            slowed = statistics.median(traced[1] for _, traced in pairs)
            pauses = statistics.median(traced[2] for _, traced in pairs)
            print(
                f"{name}, {int(parameters) / 1e6:.0f}M parameters, {device}: {plain * 1000:.1f} ms a step untraced, "
                f"{slowed * 1000:.1f} ms traced ({slowed / plain:.2f}x); {pauses:.2f} s between steps in all"
            )


if __name__ == "__main__":
    main()
