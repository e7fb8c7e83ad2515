"""The training loop and the jobs built on it: fit, prepare, adapt, probe and compare."""
