"""The task of giving each image one of several classes."""
