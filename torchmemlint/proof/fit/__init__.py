"""Making a job fit: how much it needs, its largest batch, and the edits that bring it under its budget."""
