"""`Batch`, and its conversions to tensors, files and Ray objects."""
