"""What a run knows: values, the autograd graph, where it is, and what it has recorded."""
