"""Each bit depth and option of a format decodes as its specification says, or is refused.

Pillow cannot write most of these files, so the tests lay them out by hand.
"""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from trainer.tasks.vision.images.decode import DecodeError, decode_picture, decode_pixels

WHITE_IS_ZERO, BLACK_IS_ZERO, RGB, CMYK, YCBCR, LAB = 0, 1, 2, 5, 6, 8
ORIENTATION, EXTRA_SAMPLES, SAMPLE_FORMAT, SUBSAMPLING = 274, 338, 339, 530


def random_samples(bits, channels):
    """The first pixel has the highest value, and the second has the lowest."""
    samples = np.random.RandomState(bits).randint(0, 2**bits, (6, 8, channels))
    samples[0, 0] = 2**bits - 1
    samples[0, 1] = 0
    return samples


def packed_rows(samples, bits, order=">"):
    rows = samples.reshape(len(samples), -1)
    if bits == 16:
        return [row.astype(f"{order}u2").tobytes() for row in rows]
    return [np.packbits((row[:, None] >> np.arange(bits)[::-1]) & 1).tobytes() for row in rows]


def tiff(samples, bits, photometric, *, order="<", planar=False, deflate=False, tags=None):
    height, width, channels = samples.shape
    planes = np.split(samples, channels, axis=2) if planar else [samples]
    strips = [b"".join(packed_rows(plane, bits, order)) for plane in planes]
    strips = [zlib.compress(strip) if deflate else strip for strip in strips]
    sizes = [len(strip) for strip in strips]
    fields = {256: [width], 257: [height], 258: [bits] * channels, 259: [8 if deflate else 1], 262: [photometric]}
    fields |= {273: np.cumsum([8, *sizes[:-1]]), 277: [channels], 278: [height], 279: sizes, 284: [1 + planar]}
    fields |= tags or {}
    body = b"".join(strips) + bytes(sum(sizes) % 2)
    directory = struct.pack(f"{order}H", len(fields))
    for tag, values in sorted(fields.items()):
        value = struct.pack(f"{order}{len(values)}H", *values)
        inline = value if len(value) <= 4 else struct.pack(f"{order}I", 8 + len(body))
        body += value
        directory += struct.pack(f"{order}HHI4s", tag, 3, len(values), inline)
    signature = b"II*\0" if order == "<" else b"MM\0*"
    return signature + struct.pack(f"{order}I", 8 + len(body)) + body + directory + bytes(4)


def png(samples, bits, transparent=None):
    height, width, channels = samples.shape
    colour_type = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, 0)]
    if transparent is not None:
        chunks.append(b"tRNS" + transparent.astype(">u2").tobytes())
    chunks += [b"IDAT" + zlib.compress(b"".join(b"\0" + row for row in packed_rows(samples, bits))), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def assert_shows(content, brightness, tolerance=1):
    """`brightness` runs from 0 to 1."""
    for pixels in decode_pixels(content, 3), np.asarray(decode_picture(content).convert("RGB")):
        np.testing.assert_allclose(pixels, np.broadcast_to(255 * brightness, pixels.shape), atol=tolerance, rtol=0)


@pytest.mark.parametrize("options", [{}, {"deflate": True}, {"planar": True}], ids=str)
@pytest.mark.parametrize(
    ("photometric", "bits"),
    [
        *((WHITE_IS_ZERO, bits) for bits in (1, 2, 4, 8, 16)),
        *((BLACK_IS_ZERO, bits) for bits in (1, 2, 4, 8, 12, 16)),
        *((colours, bits) for colours in (RGB, CMYK) for bits in (8, 16)),
    ],
)
def test_a_tiff_of_any_depth_spans_black_to_white(photometric, bits, options):
    samples = random_samples(bits, {RGB: 3, CMYK: 4}.get(photometric, 1))
    brightness = samples / (2**bits - 1)
    if photometric == WHITE_IS_ZERO:
        brightness = 1 - brightness
    elif photometric == CMYK:
        brightness = (1 - brightness[..., :3]) * (1 - brightness[..., 3:])
    assert_shows(tiff(samples, bits, photometric, **options), brightness, 2 if photometric == CMYK else 1)


def test_a_deep_tiff_is_turned_upright():
    samples = random_samples(12, 1)
    assert_shows(tiff(samples, 12, BLACK_IS_ZERO, tags={ORIENTATION: [6]}), np.rot90(samples, -1) / 4095)


@pytest.mark.parametrize(
    ("photometric", "samples", "colour"),
    [(LAB, (137, 0, 0), (128, 128, 128)), (LAB, (138, 81, 70), (255, 0, 0)), (YCBCR, (76, 85, 255), (255, 0, 0))],
)
def test_a_tiff_in_another_colour_space_is_converted(photometric, samples, colour):
    content = tiff(np.full((6, 8, 3), samples), 8, photometric, tags={SUBSAMPLING: [1, 1]})
    assert_shows(content, np.array(colour) / 255, tolerance=6)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (tiff(random_samples(8, 1), 8, BLACK_IS_ZERO, tags={SAMPLE_FORMAT: [2]}), "signed"),
        (tiff(random_samples(16, 1), 16, BLACK_IS_ZERO, tags={SAMPLE_FORMAT: [2]}), "signed"),
        (tiff(random_samples(10, 1), 10, BLACK_IS_ZERO), "a TIFF .* bit depth"),
        (tiff(random_samples(12, 3), 12, RGB), "a TIFF .* bit depth"),
        (tiff(random_samples(8, 2), 8, BLACK_IS_ZERO, planar=True, deflate=True, tags={EXTRA_SAMPLES: [2]}), "planes"),
        (tiff(random_samples(8, 3), 8, LAB, planar=True), "planes"),
    ],
    ids=["signed 8", "signed 16", "grey 10", "colour 12", "grey and alpha in planes", "Lab in planes"],
)
def test_a_tiff_that_would_be_misread_is_refused(content, reason):
    with pytest.raises(DecodeError, match=reason):
        decode_pixels(content, 3)


@pytest.mark.parametrize(("bits", "channels"), [(1, 1), (2, 1), (4, 1), (8, 1), (16, 1), (8, 3), (16, 3)])
def test_a_pngs_transparent_colour_is_white_at_any_depth(bits, channels):
    samples = random_samples(bits, channels)
    transparent = np.full(channels, (2**bits - 1) // 3)
    samples[1, 0] = transparent
    samples[1, 1] = transparent + 1  # At 16 bits, it differs only in the low byte.
    brightness = np.where((samples == transparent).all(2, keepdims=True), 1, samples / (2**bits - 1))
    assert_shows(png(samples, bits, transparent), brightness)


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("channels", [2, 4])
def test_a_pngs_alpha_is_laid_over_white_at_any_depth(bits, channels):
    samples = random_samples(bits, channels)
    colour, alpha = np.split(samples / (2**bits - 1), [-1], axis=2)
    assert_shows(png(samples, bits), colour * alpha + 1 - alpha, tolerance=2)


@pytest.mark.parametrize("highest", [1, 100, 255, 1023, 4095, 65535])
@pytest.mark.parametrize(("signature", "channels"), [("P5", 1), ("P6", 3)])
def test_a_pgm_or_ppm_is_scaled_by_its_maxval(highest, signature, channels):
    samples = random_samples(16, channels) * highest // 65535
    content = f"{signature} 8 6 {highest}\n".encode() + samples.astype(">u2" if highest > 255 else "u1").tobytes()
    assert_shows(content, samples / highest)


def test_an_uncompressed_ycbcr_tiff_from_pillow_keeps_its_colour():
    Image.new("RGB", (8, 6), (200, 40, 90)).convert("YCbCr").save(file := io.BytesIO(), "tiff")
    assert_shows(file.getvalue(), np.array([200, 40, 90]) / 255, tolerance=3)
