"""The former home of `save`."""

from rollyard.batch.batch import save as save
