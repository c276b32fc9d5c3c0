"""Decoding an image file's bytes into the picture that a viewer would show."""

import functools
import importlib.util
import io
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from trainer.core.errors import UsageError

HEIC = {".heic", ".heics", ".heif", ".heifs", ".hif"}
# These are all that Pillow registers for each format. Asking it would leave files out where a build lacks a plugin.
EXTENSIONS = {
    *(".jfif", ".jpe", ".jpeg", ".jpg", ".mpo"),
    *(".apng", ".png"),
    *(".avif", ".avifs"),
    *(".bmp", ".dib"),
    *(".pbm", ".pfm", ".pgm", ".pnm", ".ppm"),
    *(".tif", ".tiff"),
    ".gif",
    ".webp",
    *HEIC,
}
NEEDS_HEIC = 'HEIC photos need the heic extra: pip install "accel-trainer[heic]"'
MAX_PIXELS = 500_000_000
_FRAMES, _SCAN, _EXIF_OR_XMP = (0xFFC0, 0xFFC1, 0xFFC2), 0xFFDA, 0xFFE1  # JPEG's markers
_WHITE_IS_ZERO, _YCBCR = 0, 6  # values of TIFF's PhotometricInterpretation
_PNG_DEPTH_OFFSET = 24
_SIGNATURES = {b"II*\0": "TIFF", b"MM\0*": "TIFF", b"\xff\xd8\xff": "JPEG"}


class BadImageError(UsageError):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name, self.reason = name, reason

    def __str__(self) -> str:
        return f"{self.name} cannot be read: {self.reason}. Repair it, or go on without it with --skip-bad-images."


class DecodeError(Exception):
    """An image cannot be decoded. The message gives the reason, and `BadImageError` adds the image's name."""


@functools.cache
def can_read_heic() -> bool:
    if found := importlib.util.find_spec("pillow_heif"):
        importlib.import_module("pillow_heif").register_heif_opener()
    return found is not None


def decode_picture(content: bytes) -> Image.Image:
    """Decode to an upright grey or RGB image of 8 bits a channel, with anything transparent laid over white."""
    with _opened(content) as image:
        return _as_viewed(image, content)


def decode_pixels(content: bytes, channels: int | None, least_side: int | None = None) -> np.ndarray:
    """Like `decode_picture`, but returns a (height, width, channels) array.

    A JPEG whose sides are several times `least_side` is decoded at a half, a quarter or an eighth of its size.
    """
    if channels == 3 and (size := _plain_jpeg_size(content)) and min(size) < 2 * (least_side or math.inf):
        with suppress(DecodeError):  # On failure, Pillow decides if the file is readable, as in evaluation.
            return decode_plain_jpeg(content)
    with _opened(content) as image:
        size = image.size
        if least_side:
            image.draft(None, (least_side, least_side))
        plain = image.format == "JPEG" and image.mode == "RGB" and image.size == size and channels != 1
        if plain and image.getexif().get(ExifTags.Base.Orientation, 1) == 1:
            with suppress(DecodeError):
                return decode_plain_jpeg(content)
        return as_pixels(_as_viewed(image, content), channels)


def decode_plain_jpeg(content: bytes | np.ndarray) -> np.ndarray:
    """Decode to RGB, with exactly the values that Pillow gives, but without Pillow's two copies."""
    import simplejpeg  # It is imported late, so that `make gpu-check` runs without this compiled package.

    try:
        # The fast options would change the pixels. Without `strict`, a truncated file would be filled with grey.
        return simplejpeg.decode_jpeg(content, "RGB", fastdct=False, fastupsample=False, strict=True)
    except ValueError as error:
        raise DecodeError(str(error)) from error


def as_pixels(image: Image.Image, channels: int | None) -> np.ndarray:
    mode = {1: "L", 3: "RGB", None: image.mode}[channels]
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))


def as_picture(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def _plain_jpeg_size(content: bytes) -> tuple[int, int] | None:
    """The size of a colour JPEG with no EXIF or XMP segment. Pillow would take a tenth of a decode to find it."""
    offset = 2
    size = None
    with suppress(struct.error):
        while content.startswith(b"\xff\xd8"):
            marker, length, bits, height, width, components = struct.unpack_from(">HHBHHB", content, offset)
            if marker == _SCAN:
                return size
            if marker < 0xFFC0 or marker == _EXIF_OR_XMP:
                break
            if marker in _FRAMES and (bits, components) == (8, 3) and height * width <= MAX_PIXELS:
                size = width, height
            offset += 2 + length
    return None


@contextmanager
def _opened(content: bytes) -> Iterator[Image.Image]:
    is_heic = content[4:12] in (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftyphevx", b"ftypmif1", b"ftypmsf1")
    if is_heic and not can_read_heic():
        raise DecodeError(NEEDS_HEIC)
    # Pillow's own limit is below the 200 megapixels of some phones.
    limit = Image.MAX_IMAGE_PIXELS
    Image.MAX_IMAGE_PIXELS = None
    try:
        with _open(content) as image:
            if image.width * image.height > MAX_PIXELS:
                raise DecodeError(f"it declares {image.width}×{image.height} pixels, and the limit is {MAX_PIXELS:,}")
            yield image
    except Image.UnidentifiedImageError as error:
        raise DecodeError(_why_unidentified(content)) from error
    except Exception as error:  # On damaged files, Pillow's plugins raise many kinds of exception.
        raise DecodeError(str(error)) from error
    finally:
        Image.MAX_IMAGE_PIXELS = limit


def _open(content: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(content))
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return image
    tags = image.tag_v2
    in_planes = tags.get(ExifTags.Base.PlanarConfiguration) == 2
    if in_planes and image.mode in ("LA", "La", "PA", "LAB"):
        raise DecodeError(f"it is a TIFF whose {image.mode} channels lie in separate planes, which Pillow misreads")
    if not in_planes and tags.get(ExifTags.Base.PhotometricInterpretation) != _YCBCR:
        return image
    # Pillow reads uncompressed TIFFs without libtiff. It then takes every plane for 8 bits, and may take YCbCr for RGB.
    before = TiffImagePlugin.READ_LIBTIFF
    TiffImagePlugin.READ_LIBTIFF = True
    try:
        return Image.open(io.BytesIO(content))
    finally:
        TiffImagePlugin.READ_LIBTIFF = before


def _why_unidentified(content: bytes) -> str:
    for signature, kind in _SIGNATURES.items():
        if content.startswith(signature):
            return f"it is a {kind} that is damaged, or whose bit depth or layout Pillow does not support"
    return "it is not an image" if content else "it is empty"


def _as_viewed(image: Image.Image, content: bytes) -> Image.Image:
    tags = getattr(image, "tag_v2", {})  # Only a TIFF has them.
    is_unsigned = set(tags.get(ExifTags.Base.SampleFormat, [1])) == {1}
    if image.mode == "F" or (image.mode, image.format) == ("I", "TIFF") or not is_unsigned:
        raise DecodeError("its pixels are floats, or signed or 32-bit numbers, which have no agreed range")
    ImageOps.exif_transpose(image, in_place=True)
    has_colour_key = image.format == "PNG" and image.mode in ("L", "I;16", "RGB") and "transparency" in image.info
    transparent = _matches_colour_key(image, content) if has_colour_key else None
    if image.mode.startswith("I"):
        # Pillow's own conversion clips at 255. It also leaves 12 bits unscaled, and a deep WhiteIsZero uninverted.
        bits = tags.get(ExifTags.Base.BitsPerSample, [16])[0]
        image = Image.fromarray((np.asarray(image) >> (bits - 8)).clip(0, 255).astype(np.uint8))
        if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
            image = ImageOps.invert(image)
    if transparent is not None:
        image = image.convert("RGB")
        image.paste("white", mask=Image.fromarray(transparent))
        image.info.pop("transparency", None)
    if image.mode == "La":  # Pillow converts grey with premultiplied alpha to no other mode.
        image = image.convert("LA")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("L" if image.mode in ("1", "L") else "RGB")


def _matches_colour_key(image: Image.Image, content: bytes) -> np.ndarray:
    """Which pixels have a PNG's one transparent colour. Pillow scales the pixels to 8 bits, but not that colour."""
    bits = content[_PNG_DEPTH_OFFSET]
    samples = np.atleast_3d(np.asarray(image))
    if bits < 8:
        samples = samples // (255 // (2**bits - 1))
    elif bits == 16 and image.mode == "RGB":
        # Pillow keeps the high byte of each sample. Told that the file is little-endian, it keeps the low byte.
        low_bytes = Image.open(io.BytesIO(content))
        low_bytes.tile = [tile._replace(args="RGB;16L") for tile in low_bytes.tile]
        ImageOps.exif_transpose(low_bytes, in_place=True)
        samples = samples.astype(np.uint16) << 8 | np.asarray(low_bytes)
    return (samples == np.array(image.info["transparency"])).all(axis=2)
