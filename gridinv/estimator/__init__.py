"""Training, the model and its file, and the result."""
