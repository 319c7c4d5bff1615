"""Reading, checking and merging the tensors of a model checkpoint."""
