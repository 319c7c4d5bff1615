"""`Batch`, and its conversions to tensors, files and Ray objects."""

from rollyard.batch.batch import Batch

__all__ = ["Batch"]
