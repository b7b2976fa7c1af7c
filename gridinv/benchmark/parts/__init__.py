"""The parts of the benchmark. Each is a generator of tables for one subject."""
