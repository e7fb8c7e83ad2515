"""Choosing between models: cost sheets, controlled comparisons and attention plots."""
