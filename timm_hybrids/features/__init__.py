"""What few-label learning stands on: branches, their features, and groups of copies."""
