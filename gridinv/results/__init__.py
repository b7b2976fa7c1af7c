"""The tables that are read from an estimate."""
