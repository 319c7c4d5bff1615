"""One interface for inference engines. These names are what a back end from another package needs."""

from rollyard.engines.base import Engine, Failed, Finding, Info, Load, Output, Refused, Request, Unavailable
from rollyard.engines.control import Control

__all__ = ["Control", "Engine", "Failed", "Finding", "Info", "Load", "Output", "Refused", "Request", "Unavailable"]
