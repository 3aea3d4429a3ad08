"""Settings from the command line and from `pyproject.toml`, and the version of torch that a project asks for."""
