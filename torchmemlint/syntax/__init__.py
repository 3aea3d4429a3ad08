"""Source text to a small IR: an outline of every file, and libcst for the parts that are analysed."""
