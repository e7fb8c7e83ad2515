"""The task of finding faults, having learnt from good images alone."""
