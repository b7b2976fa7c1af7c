"""Planning studies on an estimate's posterior: what-if, hosting capacity and envelopes."""
