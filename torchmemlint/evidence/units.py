"""Figures as they are written in a report."""

from __future__ import annotations

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

HOST_BYTES_PER_NODE = 550
"""An estimate: the heap grew by 440 to 700 bytes a node for an MLP, a transformer and a GRU."""


def size(count: float) -> str:
    for unit, name in ((GIB << 10, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if abs(count) >= unit:
            return f"{count / unit:.1f} {name}" if abs(count) < 100 * unit else f"{count / unit:.0f} {name}"
    return f"{count:.0f} B"


def roughly(count: float) -> str:
    """Two significant digits, which is all that a projection deserves."""
    return f"{int(float(f'{count:.2g}')):,}"
