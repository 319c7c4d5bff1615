"""Child processes, RPC between them, loading user code, and limits on calls."""
