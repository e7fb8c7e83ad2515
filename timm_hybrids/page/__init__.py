"""The labelling page: a local server, and a second process that learns while the user labels."""
