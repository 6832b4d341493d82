"""A contact sheet: a few images of each class, as the model will see them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from fedloom.results.tables import printable
from fedloom.settings.errors import Refused

CLASSES, EACH, SIDE, MARGIN = 40, 10, 64, 150


def draw_sheet(x: np.ndarray, y: np.ndarray, classes: Sequence[str], file: Path) -> None:
    sheet = Image.new("RGB", (MARGIN + EACH * (SIDE + 2), min(CLASSES, len(classes)) * (SIDE + 2)), "white")
    for label, name in enumerate(classes[:CLASSES]):
        top, rows = label * (SIDE + 2), np.flatnonzero(y == label)
        ImageDraw.Draw(sheet).text(
            (6, top + SIDE // 2), printable(name)[:20], "black", anchor="lm", font_size=13
        )
        for column, image in enumerate(x[rows[:: max(1, len(rows) // EACH)][:EACH]]):
            if image.dtype != np.uint8:
                image = (255 * (image - image.min()) / max(np.ptp(image), 1e-9)).astype(np.uint8)
            picture = Image.fromarray(image.transpose(1, 2, 0) if len(image) == 3 else image[0])
            sheet.paste(picture.resize((SIDE, SIDE)), (MARGIN + column * (SIDE + 2), top))
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        sheet.save(file)
    except (OSError, ValueError) as error:
        raise Refused(f"Cannot write {file}: {error}. Choose another .png file with --sheet.") from None
