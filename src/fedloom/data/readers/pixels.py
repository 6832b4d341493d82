"""One image file to bytes, channels first. Training and prediction share this. It runs in worker
processes."""

import io
import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

Source = str | bytes  # a path, or the content of a file
Chunk = Callable[[], Iterable[Source]]
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # told by content; none runs another program
_DEEP = ("I", "I;16", "I;16B", "I;16L", "F")


class Form(NamedTuple):
    """How every image of a set is read. `black` and `white` apply to images of over 8 bits."""

    channels: int
    height: int
    width: int
    black: float = 0
    white: float = 65535


def _open(source: Source) -> Image.Image:
    return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=FORMATS)


Seen = tuple[float, ...]  # height, width, whether it has colour, and its extremes if it is deep; else NaN


def _load(source: Source) -> tuple[Image.Image, Seen]:
    with _open(source) as image:
        image.load()
        if "exif" in image.info or image.format == "TIFF":
            ImageOps.exif_transpose(image, in_place=True)
    deep = np.asarray(image) if image.mode in _DEEP else None
    extremes = (np.nan, np.nan) if deep is None else (np.nanmin(deep), np.nanmax(deep))
    return image, (image.height, image.width, _coloured(image), *extremes)


def _coloured(image: Image.Image) -> bool:
    if image.mode == "P":
        return bool(np.ptp(np.reshape(image.getpalette() or [0] * 3, (-1, 3)), axis=1).any())
    return image.mode not in ("1", "L", "LA", *_DEEP)


def _pixels(image: Image.Image, form: Form) -> bytes:
    if image.mode in _DEEP:
        shares = (np.nan_to_num(np.asarray(image, np.float64)) - form.black) / (form.white - form.black)
        image = Image.fromarray((255 * shares.clip(0, 1)).round().astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != (mode := "L" if form.channels == 1 else "RGB"):
        image = image.convert(mode)
    if image.size != (form.width, form.height):
        image = image.resize((form.width, form.height), Image.Resampling.BILINEAR)
    return b"".join(image.tobytes("raw", band) for band in mode)


def read(source: Source, form: Form) -> np.ndarray:
    return np.frombuffer(_pixels(_load(source)[0], form), np.uint8).reshape(form[:3])


def reason(error: Exception) -> str:
    return "not an image, or empty" if isinstance(error, Image.UnidentifiedImageError) else f"{error!s:.80}"


def decode(chunk: Chunk, form: Form, path: str, offset: int) -> tuple[np.ndarray, dict[int, str]]:
    """Write the chunk's images into the file from `offset` on.

    Returns what was seen of those that could be read, and why the others could not, by their place.
    """
    seen, failed = [], {}
    with warnings.catch_warnings(action="ignore"), open(path, "r+b") as file:  # noqa: PTH123
        for place, source in enumerate(chunk()):
            try:
                image, facts = _load(source)
                content = _pixels(image, form)
            except Exception as error:
                failed[place] = reason(error)
            else:
                seen.append(facts)
                file.seek(offset + place * len(content))
                file.write(content)
    return np.reshape(seen, (-1, 5)), failed


def glance(chunk: Chunk) -> list[Seen]:
    """What is seen of the chunk's first image."""
    try:
        return [_load(next(iter(chunk())))[1]]
    except Exception:  # `decode` says why
        return []


def resize(sample: np.ndarray, height: int, width: int) -> np.ndarray:
    """An image that is already an array, by the same rule as a file."""
    planes = (Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR) for plane in sample)
    return np.stack([np.asarray(plane) for plane in planes])
