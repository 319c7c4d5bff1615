"""One interface for inference engines. These names are what a back end from another package needs."""

from rollyard.engines.base import Engine, Finding, Info, Output, Request
from rollyard.engines.control import Control
from rollyard.errors import Failed, Refused, Unavailable
from rollyard.types import Load

__all__ = ["Control", "Engine", "Failed", "Finding", "Info", "Load", "Output", "Refused", "Request", "Unavailable"]
