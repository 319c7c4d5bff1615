"""This package launches engines, on this machine or on Ray, and keeps them running. Start at `supervisor.py`."""
