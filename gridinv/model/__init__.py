"""What users hold: the model, its results, the tracker and the torch module."""
