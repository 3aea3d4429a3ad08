"""Times a transformer's training step with and without the calls that TML403 reports."""

import argparse
import gc
import statistics
import time

import torch
from torch import nn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20, help="timed steps for each variant")
    steps = parser.parse_args().steps

    cuda = torch.cuda.is_available()
    device = "cuda" if cuda else "cpu"
    width, depth, length = (1024, 8, 512) if cuda else (128, 2, 64)
    layer = nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True)
    model = nn.TransformerEncoder(layer, depth).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    batch = torch.randn(8, length, width, device=device)

    def timed_step(after) -> float:
        start = time.perf_counter()
        with torch.autocast(device, torch.bfloat16, enabled=cuda):
            loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        after()
        if cuda:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    variants = {"nothing": lambda: None, "`gc.collect()`": gc.collect}
    if cuda:
        variants["`torch.cuda.empty_cache()`"] = torch.cuda.empty_cache
    size = sum(parameter.numel() for parameter in model.parameters())
    machine = torch.cuda.get_device_name() if cuda else "CPU"
    print(f"{machine}, torch {torch.__version__}, {size / 1e6:.1f}M parameters, batch 8 x {length}, median of {steps}")
    print("\n| After each step | Step time | Ratio |\n|---|--:|--:|")
    medians = {}
    for name, after in variants.items():
        warm_up = 5
        medians[name] = statistics.median([timed_step(after) for _ in range(warm_up + steps)][warm_up:])
        print(f"| {name} | {medians[name] * 1000:.1f} ms | {medians[name] / medians['nothing']:.2f}x |")


if __name__ == "__main__":
    main()
