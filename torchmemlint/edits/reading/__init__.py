"""Reads a file's syntax tree to find where each value can go. What it has no rule for is an escape.

It shares nothing with `flow/`: that looks for likely leaks and may guess, whereas a safe fix needs every use.
"""
