"""Source text to trees: an outline of every file for the index, and the IR of what the analysis enters."""
