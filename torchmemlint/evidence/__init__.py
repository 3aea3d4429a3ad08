"""Turns a capture and the static findings in it into verdicts. Never imports torch."""
