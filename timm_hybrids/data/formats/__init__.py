"""One reader for each way in which people store images and labels."""
