"""Starts the user's command with the tracer inside every Python process, and ends it. Never imports torch."""
