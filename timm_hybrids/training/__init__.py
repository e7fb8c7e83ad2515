"""What goes beyond one head: training in epochs, `probe`'s trials, and advice on labels."""
