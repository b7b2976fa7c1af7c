"""From aligned readings to a posterior over hypotheses, and a status for each snapshot."""
