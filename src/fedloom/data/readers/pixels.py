"""One image file to bytes, channels first. Training and prediction share this. It runs in worker
processes."""

import io
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

Source = str | bytes  # a path, or the content of a file
Chunk = Callable[[], Iterable[Source]]
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # told by content; none runs another program
_DEEP = ("I", "I;16", "I;16B", "I;16L", "F")
_ORIENTATION = 0x0112


class Form(NamedTuple):
    """How every image of a set is read. `black` and `white` apply to images of over 8 bits."""

    channels: int
    height: int
    width: int
    black: float = 0
    white: float = 65535


def _open(source: Source) -> Image.Image:
    return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=FORMATS)


def survey(chunk: Chunk) -> np.ndarray:
    """For each image: height, width, whether it has colour, and its extremes if it is deep. NaN if
    unreadable."""
    rows = []
    for source in chunk():
        try:
            with warnings.catch_warnings(action="ignore"), _open(source) as image:
                turned = image.format != "PNG" and image.getexif().get(_ORIENTATION, 1) > 4
                deep = np.asarray(image) if image.mode in _DEEP else None
                extremes = (np.nan, np.nan) if deep is None else (np.nanmin(deep), np.nanmax(deep))
                rows.append((*image.size[:: 1 if turned else -1], _coloured(image), *extremes))
        except Exception:  # `decode` says why
            rows.append((np.nan,) * 5)
    return np.array(rows, np.float64).reshape(-1, 5)


def _coloured(image: Image.Image) -> bool:
    if image.mode == "P":
        return bool(np.ptp(np.reshape(image.getpalette() or [0] * 3, (-1, 3)), axis=1).any())
    return image.mode not in ("1", "L", "LA", *_DEEP)


def read(source: Source, form: Form) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"), _open(source) as file:
        file.load()
        image: Any = file
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode in _DEEP:
            shares = (np.nan_to_num(np.asarray(image, np.float64)) - form.black) / (form.white - form.black)
            image = Image.fromarray((255 * shares.clip(0, 1)).round().astype(np.uint8))
        elif image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("L" if form.channels == 1 else "RGB")
        pixels = np.asarray(image.resize((form.width, form.height), Image.Resampling.BILINEAR))
    return pixels.reshape(form.height, form.width, -1).transpose(2, 0, 1)


def reason(error: Exception) -> str:
    return "not an image, or empty" if isinstance(error, Image.UnidentifiedImageError) else f"{error!s:.80}"


def decode(chunk: Chunk, form: Form, path: str, offset: int) -> dict[int, str]:
    """Write the chunk's images into the file from `offset` on. Returns why some failed, by their place."""
    failed = {}
    with open(path, "r+b") as file:  # noqa: PTH123
        file.seek(offset)
        for place, source in enumerate(chunk()):
            try:
                pixels = read(source, form)
            except Exception as error:
                failed[place], pixels = reason(error), np.zeros(form[:3], np.uint8)
            file.write(pixels.tobytes())
    return failed


def resize(sample: np.ndarray, height: int, width: int) -> np.ndarray:
    """An image that is already an array, by the same rule as a file."""
    planes = (Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR) for plane in sample)
    return np.stack([np.asarray(plane) for plane in planes])
