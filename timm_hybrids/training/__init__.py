"""Ways to fit a model to data."""
