"""What is assumed before any reading: load regimes, switching states and tolerances."""
