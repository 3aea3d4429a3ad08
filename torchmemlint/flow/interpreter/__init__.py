"""Walks the IR: names, calls, assignments, branches and loops."""
