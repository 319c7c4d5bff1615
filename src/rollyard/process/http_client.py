"""JSON over HTTP to a service whose calls are safe to repeat."""

import asyncio
from typing import Any, TypeVar

import aiohttp
import msgspec
from yarl import URL

from rollyard.errors import InputError, ServiceError, describe

T = TypeVar("T")
ATTEMPTS = 3
LARGEST_REPLY = 64 << 20


def is_url(text: object) -> bool:
    return isinstance(text, str) and text.lower().startswith(("http://", "https://"))


def shown(url: str) -> str:
    """Without what may be a secret."""
    return str(URL(url).with_user(None).with_query(None))


class Busy(ServiceError):
    """It may be worth asking again."""


class ServiceClient:
    def __init__(self, url: str, route: str) -> None:
        """`route` is added to a URL that has no path."""
        try:
            address = URL(url)
        except (ValueError, TypeError):
            address = URL()
        if not (is_url(url) and address.host):
            raise InputError(f"{url!r} is not a URL such as http://localhost:8080{route}")
        self._url = address.with_path(route, keep_query=True) if address.path == "/" else address
        self.name = shown(str(self._url))
        self._session: aiohttp.ClientSession | None = None

    async def post(self, body: dict[str, Any], reply: type[T]) -> T:
        """The reply's type may raise `Busy` as it is made. The caller sets the deadline."""
        for attempt in range(1, ATTEMPTS + 1):
            try:
                return msgspec.json.decode(await self._post(msgspec.json.encode(body)), type=reply)
            except msgspec.DecodeError as error:
                raise ServiceError(f"{self.name} gave a reply of another shape: {error}") from error
            except (Busy, aiohttp.ClientError, OSError) as error:
                if attempt == ATTEMPTS:
                    raise ServiceError(f"{self.name}: {describe(error)} ({ATTEMPTS} attempts)") from error
                await asyncio.sleep(0.2 * attempt**2)
        raise AssertionError

    async def _post(self, body: bytes) -> bytearray:
        if self._session is None:
            connector = aiohttp.TCPConnector(limit=0)
            self._session = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=None))
        headers, data = {"Content-Type": "application/json"}, bytearray()
        async with self._session.post(self._url, data=body, headers=headers, allow_redirects=False) as response:
            async for chunk in response.content.iter_any():
                data += chunk
                if len(data) > LARGEST_REPLY:
                    raise ServiceError(f"{self.name} gave a reply of over {LARGEST_REPLY >> 20} MiB")
        if response.status != 200:
            text = f"HTTP {response.status}, {data[:200].decode(errors='replace')}"
            raise (
                Busy(text) if response.status >= 500 or response.status == 429 else ServiceError(f"{self.name}: {text}")
            )
        return data

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()
