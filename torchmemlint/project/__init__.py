"""From paths to findings: files, configuration, decoding, suppression, the cache and workers.

A fully cached run imports most of this package, so its modules load anything heavy inside the function that needs it.
"""
