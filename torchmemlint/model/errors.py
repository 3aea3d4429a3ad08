"""Failures whose message is meant for the user."""


class ConfigurationError(Exception):
    """An option, a configuration file or a baseline is wrong, so no result could be trusted."""


class UnreadableSource(Exception):
    """One file cannot be read or decoded. The message names the cause, not the file."""


def cause(error: OSError) -> str:
    """The system's reason, without the number and the path that `str(error)` adds."""
    reason = error.strerror or str(error)
    return reason[:1].lower() + reason[1:]
