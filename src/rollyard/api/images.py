"""The images of a request. No file is ever read, and a URL is fetched only from a host that the user has allowed."""

import asyncio
from collections.abc import Collection

import aiohttp
from yarl import URL

from rollyard.chat.chat import Chat
from rollyard.chat.images import to_png
from rollyard.chat.messages import as_parts
from rollyard.errors import InputError
from rollyard.types import Message

FETCH_S = 30.0
MAX_IMAGES = 256


async def load_images(messages: list[Message], chat: Chat, hosts: Collection[str], max_bytes: int) -> None:
    """Replace the URL in each image part with its PNG."""
    parts = [part for message in messages for part in as_parts(message["content"]) if part["type"] == "image"]
    if len(parts) > MAX_IMAGES:
        raise InputError(f"a request may have at most {MAX_IMAGES} images")

    def convert(source: str | bytes) -> bytes:
        chat.vision.tokens(png := to_png(source))  # which is slow the first time
        return png

    for part in parts:
        url = part["image"]
        source = url if url.startswith("data:") else await _fetch(url, hosts, max_bytes)
        part["image"] = await asyncio.to_thread(convert, source)


async def _fetch(text: str, hosts: Collection[str], max_bytes: int) -> bytes:
    try:
        url = URL(text)
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise InputError("an image must be a data URL")
    if url.host not in hosts:
        raise InputError(f"no image is fetched from {url.host}: send a data URL, or allow that with --image-host")
    data = bytearray()
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(FETCH_S)) as http,
            http.get(url, allow_redirects=False) as response,
        ):
            if response.status != 200:
                raise InputError(f"{url.host} answered {response.status} for an image; no redirect is followed")
            async for chunk in response.content.iter_any():
                data += chunk
                if len(data) > max_bytes:
                    raise InputError(f"an image from {url.host} has over {max_bytes} bytes")
    except (aiohttp.ClientError, OSError) as error:
        raise InputError(f"an image cannot be fetched from {url.host}: {type(error).__name__}") from error
    return bytes(data)
