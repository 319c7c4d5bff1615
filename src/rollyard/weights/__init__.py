"""From a trainer's tensors to every replica. Only `shipment` and `sender` import without torch."""
