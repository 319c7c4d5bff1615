"""One interface, and one file for each kind of tool. See docs/tools.md."""

from rollyard.errors import ServiceError
from rollyard.tools.base import Tool, ToolError, ToolResult
from rollyard.tools.code import Code
from rollyard.tools.function import Function
from rollyard.tools.mcp import Mcp
from rollyard.tools.search import Search

__all__ = ["Code", "Function", "Mcp", "Search", "ServiceError", "Tool", "ToolError", "ToolResult"]
