"""The abstract interpreter. It runs on `state`, by the tables and rules in `semantics`."""
