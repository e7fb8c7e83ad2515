"""Predictions, domain shift, costs, intervals and plots."""
