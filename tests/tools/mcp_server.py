"""A real MCP server, from the official SDK. Usage: mcp_server.py [PORT]"""

import asyncio
import io
import os
import sys

from mcp.server.mcpserver import Image, MCPServer

server = MCPServer("test", log_level="CRITICAL")


@server.tool()
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


@server.tool()
def who() -> str:
    return f"{os.getpid()} {os.environ.get('GREETING')}"


@server.tool()
def draw() -> Image:
    import PIL.Image

    PIL.Image.new("RGB", (8, 8), "red").save(buffer := io.BytesIO(), "PNG")
    return Image(data=buffer.getvalue(), format="png")


@server.tool()
async def fail(how: str) -> str:
    if how == "die":
        os._exit(1)
    await asyncio.sleep(1000)


if __name__ == "__main__":
    if sys.argv[1:]:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
