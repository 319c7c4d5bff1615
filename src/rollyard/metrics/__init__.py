"""Counters, the Prometheus page, the progress line and a run's summary."""
