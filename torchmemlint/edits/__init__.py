"""Builds edits, judges their safety and applies them, for `check --fix` and `trace --fix` alike."""
