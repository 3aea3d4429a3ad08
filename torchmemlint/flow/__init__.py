"""An abstract interpreter: runs code on facts in place of values, and records what it does to memory."""
