"""What learning from few labels stands on: views of the images, and a table of their features."""
