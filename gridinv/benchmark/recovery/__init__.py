"""Training with no grid file: its bars, and DipDNN on recordings alone."""
