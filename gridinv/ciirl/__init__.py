"""CIIRL: inference that holds across domains."""
