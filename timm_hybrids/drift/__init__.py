"""What a model's data looked like, and whether new images look like it."""
