"""This module connects to a Ray cluster."""

import logging
import threading
from typing import Any

from rollyard.errors import SetupError, describe, require

_lock = threading.Lock()


def connect(address: str) -> Any:
    """Block until Ray is connected, and return its module. An existing connection is used, and none is ever closed."""
    ray = require("ray", "Running on Ray", "ray")
    with _lock:
        if not ray.is_initialized():
            try:
                ray.init(address, logging_level=logging.ERROR)
            except Exception as error:
                raise SetupError(f"Ray cannot be reached at {address!r}: {describe(error)}") from error
    return ray
