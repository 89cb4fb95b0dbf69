"""`Net` and `Model` as users hold them, and the model file."""
