"""`bench` and `plan`: workloads, a simulated pool, and comparisons of policies on it or on real engines."""
