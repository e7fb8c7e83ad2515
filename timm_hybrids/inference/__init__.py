"""Running a finished model over images: its one forward pass, and how it is scored."""
