"""Hub folders, cards and conversion."""
