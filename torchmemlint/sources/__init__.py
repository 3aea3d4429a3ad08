"""Finding, reading and writing scripts and notebooks."""
