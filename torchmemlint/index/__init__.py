"""The one place that knows the project: who imports, calls, writes, reads or clears what."""
