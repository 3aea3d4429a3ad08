"""What torch, Python and the frameworks do to values."""
