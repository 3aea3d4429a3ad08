"""The linter for PyTorch memory."""
