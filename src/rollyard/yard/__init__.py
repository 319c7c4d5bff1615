"""The entry points `Yard`, `AsyncYard` and `SharedYard`, and the resources that they own."""
