"""Sends a trainer's weights to every replica. Only `update` and `sender` import without torch."""
