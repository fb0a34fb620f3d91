"""An image as a row names it, as the bytes of its file, and decoded."""

import base64
import binascii
import io
import os
import re
import stat
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import PIL.ImageCms
import PIL.ImageOps
import xxhash

from ftkit.data.formats.values import as_list, is_missing
from ftkit.data.rows import BadRow, excerpt

MAX_FILE_BYTES = 1 << 28
MAX_PIXELS = 8192 * 8192  # a small file can hold many more, and each takes tens of bytes on its way to the model
# Pillow knows more, but hands some of them, such as EPS, to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
_ADDRESS = re.compile(r"[A-Za-z][\w+.-]+://")
_SOURCE_KEYS = ("bytes", "path", "image", "image_url", "url", "content", "source")

Reference = str | bytes  # a path, or a file's content


class SeenFile(NamedTuple):
    """What a path held when the data was tokenised. Both are None for a file that could not be read."""

    path: str
    state: list[int] | None
    digest: int | None


def references_in(cell: Any, column: str) -> list[Reference]:
    listed = isinstance(cell, list | tuple) or (isinstance(cell, str) and re.match(r"""\s*\[\s*["'{\]]""", cell))
    items = (as_list(cell, column) if isinstance(cell, str) else cell) if listed else [cell]
    return [found for item in items if (found := reference_in(item, column)) is not None]


def reference_in(value: Any, subject: str) -> Reference | None:
    """Return the path or the bytes that a value names, also in `datasets`' {bytes, path} and in image parts."""
    if isinstance(value, dict):
        if isinstance(encoded := value.get("data" if value.get("type") == "base64" else "base64"), str):
            return _from_base64(encoded, subject)
        if (key := next((key for key in _SOURCE_KEYS if value.get(key) is not None), None)) is not None:
            return reference_in(value[key], subject)
        if {name for name, item in value.items() if item is not None} <= {"type", "index", "text", "detail"}:
            return None
    elif isinstance(value, PIL.Image.Image):  # from a transform
        _as_shown(value).convert("RGBA").save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()
    elif isinstance(value, bytes):
        return value
    elif isinstance(value, os.PathLike):
        return os.fspath(value)
    elif isinstance(value, str) and value.startswith("data:"):
        return _from_base64(value.partition(",")[2], subject)
    elif isinstance(value, str) and _ADDRESS.match(value) and not value.startswith("file://"):
        raise BadRow(
            f"{subject} has the address {excerpt(value)}, and ftkit fetches none. Download it, and give its path."
        )
    elif isinstance(value, str) or is_missing(value):
        return (value.strip().removeprefix("file://") or None) if isinstance(value, str) else None
    raise BadRow(f"{subject} must be an image's path or bytes, and is {excerpt(value)}.")


def _from_base64(text: str, subject: str) -> bytes:
    try:
        return base64.b64decode(text)
    except (binascii.Error, ValueError) as error:
        raise BadRow(f"{subject} has an image that is not valid base64 ({error}).") from error


def resolve(path: str, folder: Path) -> str:
    """Return an image's path from the data file's folder. Rows that were written on Windows have backslashes."""
    options = [str(folder / os.path.expanduser(spelling)) for spelling in (path, path.replace("\\", "/"))]
    return options[1] if not os.path.exists(options[0]) and os.path.exists(options[1]) else options[0]


def content_digest(content: bytes) -> int:
    return xxhash.xxh3_64_intdigest(content)


def look_at(path: str) -> tuple[SeenFile, bytes | BadRow]:
    """Read an image's file. It returns the file's state, with its content or with why it cannot be read."""
    state = _state(path)  # first, so that a change during the read shows at the next start
    try:
        found = os.stat(path)
        if stat.S_ISREG(found.st_mode) and found.st_size <= MAX_FILE_BYTES:
            content = Path(path).read_bytes()
            return SeenFile(path, state, content_digest(content)), content
        cause = f"is no file of at most {MAX_FILE_BYTES >> 20} MiB"
    except FileNotFoundError:
        cause = "does not exist. A relative path counts from the data file's folder"
    except (OSError, ValueError) as error:
        cause = f"cannot be read: {getattr(error, 'strerror', None) or error}"
    return SeenFile(path, state, None), BadRow(f"the image {path if len(path) < 300 else excerpt(path)} {cause}.")


def _state(path: str) -> list[int] | None:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return [found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns]


def decode(content: bytes, subject: str) -> PIL.Image.Image:
    """Decode an image as a viewer shows it, in 8-bit RGB, with white where it was transparent."""
    PIL.Image.init()
    try:
        with warnings.catch_warnings(action="ignore", category=PIL.Image.DecompressionBombWarning):
            opened = PIL.Image.open(io.BytesIO(content), formats=[name for name in _FORMATS if name in PIL.Image.OPEN])
        if opened.width * opened.height > MAX_PIXELS:
            raise ValueError(f"it has {opened.width:,} × {opened.height:,} pixels, over {MAX_PIXELS:,}. Shrink it")
        image = _as_shown(opened)
        if image.has_transparency_data:
            image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except PIL.UnidentifiedImageError as error:
        raise BadRow(f"{subject} is damaged, or none of {', '.join(_FORMATS)}.") from error
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise BadRow(f"{subject} cannot be decoded: {str(error).rstrip('.')}.") from error


def _as_shown(image: PIL.Image.Image) -> PIL.Image.Image:
    """Turn an image upright, and convert it to eight bits a channel in sRGB. A transform's own images come here too."""
    image = PIL.ImageOps.exif_transpose(image)
    profile = image.info.pop("icc_profile", None)
    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip the values to 255
        values = np.nan_to_num(np.asarray(image))
        if image.mode == "F" and values.max() <= 1:
            values = np.round(values * 255)
        elif image.mode.startswith("I;16") or values.max() > 255:
            values = values // 256
        grey = PIL.Image.fromarray(values.clip(0, 255).astype(np.uint8))
        if isinstance(transparent := image.info.get("transparency"), int):
            grey.putalpha(PIL.Image.fromarray(np.asarray(image) != transparent))
        image = grey
    return _in_srgb(image, profile) if profile else image


def _in_srgb(image: PIL.Image.Image, profile: bytes) -> PIL.Image.Image:
    """Apply an embedded colour profile, such as a phone's Display P3. A viewer too ignores an unusable one."""
    try:
        own = PIL.ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "sRGB" in (own.profile.profile_description or ""):
            return image
        colours = image.convert({"GRAY": "L", "CMYK": "CMYK"}.get(own.profile.xcolor_space.strip(), "RGB"))
        shown = PIL.ImageCms.profileToProfile(colours, own, PIL.ImageCms.createProfile("sRGB"), outputMode="RGB")
    except (OSError, PIL.ImageCms.PyCMSError):
        return image
    assert shown is not None
    shown.info.clear()
    if image.has_transparency_data:
        shown.putalpha(image.convert("RGBA").getchannel("A"))
    return shown
