"""What is assumed before any reading: load load priors, switching states and tolerances."""
