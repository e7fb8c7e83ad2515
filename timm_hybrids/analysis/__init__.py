"""Domain shift, costs, comparisons and plots."""
