"""DipDNN: an invertible network with an analytic inverse."""
