"""`trace --fix`: edits that are kept only when a second run shows that they cure the leak and change no result."""
