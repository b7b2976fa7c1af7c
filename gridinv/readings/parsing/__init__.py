"""From the cells of a table to reports: its header, numbers, times and flags."""
