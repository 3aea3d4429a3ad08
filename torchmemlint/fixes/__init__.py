"""Choosing fixes and applying them to the bytes of a file."""
