"""Safe writing, escaping, plots and the progress bar."""
