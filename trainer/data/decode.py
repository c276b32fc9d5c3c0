"""From an image file to the picture that a viewer would show."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from trainer.errors import UsageError

EXTENSIONS = {".avif", ".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}


def read_image(path: Path) -> Image.Image:
    """An upright image of 8 bits a channel, with anything transparent laid over white."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UsageError(f"{path} cannot be read as an image ({error}). Repair or remove it.") from error
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit values at 255.
        return Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
