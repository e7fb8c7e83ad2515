"""Tasks: all that differs between classes, numbers, tags and a detector."""
