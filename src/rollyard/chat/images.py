"""Conversion of any image to an RGB PNG, because engines differ in how they treat JPEG, transparency and rotation."""

import base64
import io
import warnings
from pathlib import Path
from typing import Any

from rollyard.errors import InputError, describe, require

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


def to_png(source: Any, folder: Path | None = None) -> bytes:
    """Convert a PIL image, bytes, a data URL, a path, or a dict that holds one. A relative path starts at `folder`."""
    pillow, image_ops = require("PIL.Image", "An image", "chat"), require("PIL.ImageOps", "An image", "chat")
    while isinstance(source, dict):
        keys = ("bytes", "image", "path", "url", "image_url")
        source = next((source[key] for key in keys if source.get(key) is not None), None)
    try:
        data = None if isinstance(source, pillow.Image) else _read(source, folder)
        with warnings.catch_warnings(action="error", category=pillow.DecompressionBombWarning):
            image = source if data is None else pillow.open(io.BytesIO(data), formats=_FORMATS)
            image.load()
        if data and (image.format, image.mode) == ("PNG", "RGB") and not image.info.keys() & {"exif", "transparency"}:
            return data
        image = image_ops.exif_transpose(image).convert("RGBA")
        flat = pillow.new("RGB", image.size, "white")
        flat.paste(image, mask=image)
        flat.save(buffer := io.BytesIO(), "PNG", compress_level=1)
    except InputError:
        raise
    except Exception as error:
        name = f"the image {str(source)[:80]}" if isinstance(source, str | Path) else "an image"
        if isinstance(error, pillow.UnidentifiedImageError):
            raise InputError(f"{name} cannot be read: it is none of {', '.join(_FORMATS)}") from error
        raise InputError(f"{name} cannot be read: {getattr(error, 'strerror', None) or describe(error)}") from error
    return buffer.getvalue()


def from_png(png: bytes) -> Any:
    return require("PIL.Image", "An image", "chat").open(io.BytesIO(png))


def data_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def _read(source: Any, folder: Path | None) -> bytes:
    if isinstance(source, bytes | bytearray):
        return bytes(source)
    if not isinstance(source, str | Path):
        raise InputError(f"an image must be a PIL image, bytes, a path or a data URL, not a {type(source).__name__}")
    text = str(source)
    if text.startswith("data:"):
        return base64.b64decode(text.partition(",")[2])
    if text.lower().startswith(("http://", "https://")):
        raise InputError(f"the image {text[:80]} is a URL, and none is fetched: give its bytes or a path")
    path = Path(text.removeprefix("file://")).expanduser()
    path = folder / path if folder and (folder / path).exists() else path
    if path.exists() and not path.is_file():
        raise InputError(f"the image {path} is not a file")
    return path.read_bytes()
