"""Checks a set of files: workers, the cache, suppression and the baseline.

A fully cached run imports most of this package, so its modules load anything heavy inside the function that needs it.
"""
