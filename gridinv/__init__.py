"""State estimation for distribution feeders."""
