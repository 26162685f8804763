import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from engine.models.image_sandbox import decode_image

GREYS = np.arange(0, 240, 10, np.uint8).reshape(4, 6)
COLOURS = np.stack([GREYS, GREYS[::-1], 255 - GREYS], axis=2)
GREY, COLOUR = Image.fromarray(GREYS), Image.fromarray(COLOURS)
PALETTE = COLOUR.quantize(24)
DEEP = GREYS.astype(np.uint16) * 257


def saved(image, image_format="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(data := io.BytesIO(), image_format, **options)
    return data.getvalue()


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(width, rows, depth, colour_type, *chunks):
    """For the kinds of PNG that Pillow does not write."""
    header = chunk(b"IHDR", struct.pack(">IIBB3x", width, len(rows), depth, colour_type))
    pixels = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows), 1))
    return b"".join([b"\x89PNG\r\n\x1a\n", header, *chunks, pixels, chunk(b"IEND", b"")])


def exif(orientation):
    tags = Image.Exif()
    tags[0x112] = orientation
    return tags


def on_white(pixels, alpha):
    pixels, alpha = np.atleast_3d(pixels), alpha[..., None] / 255
    return pixels * alpha + 255 * (1 - alpha)


def swapped_red_and_blue():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    renamed = profile.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    return renamed.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")


FIRST_CLEAR = np.where(GREYS, 255, 0)
FRAMES = {"save_all": True, "append_images": [ImageOps.invert(COLOUR)]}
FLAT = np.full((8, 8, 3), (200, 90, 30), np.uint8)
CASES = {
    "1 bit": (saved(GREYS > 99), (GREYS > 99) * 255),
    "16-bit grey": (saved(DEEP), GREYS),
    "16-bit grey, a clear level": (
        saved(DEEP, transparency=2570),
        on_white(GREYS, 255 * (GREYS != 10)),
    ),
    "2-bit grey, a clear level": (
        png(4, [b"\x1b"], 2, 0, chunk(b"tRNS", b"\0\1")),
        [[0, 255, 170, 255]],
    ),
    "16-bit RGB, a clear colour": (
        png(2, [b"\x40" * 6 + b"\x20" * 6], 16, 2, chunk(b"tRNS", b"\x40" * 6)),
        [[255, 32]],
    ),
    "16-bit big-endian": (saved(DEEP.astype(">u2"), "TIFF"), GREYS),
    "32-bit integers": (saved(DEEP.astype(np.int32), "TIFF"), GREYS),
    "floats to 1": (saved(GREYS.astype(np.float32) / 255, "TIFF"), GREYS),
    "floats to 255": (saved(GREYS.astype(np.float32), "TIFF"), GREYS),
    "clear palette entry": (
        saved(PALETTE, "GIF", transparency=PALETTE.getpixel((0, 0))),
        on_white(COLOURS, FIRST_CLEAR),
    ),
    "palette with alpha": (
        saved(PALETTE, transparency=bytes([51] * 24)),
        on_white(COLOURS, np.full((4, 6), 51)),
    ),
    "LA": (saved(np.dstack([GREYS, GREYS[::-1]])), on_white(GREYS, GREYS[::-1])),
    "RGBA": (saved(np.dstack([COLOURS, GREYS]), "WEBP", lossless=True), on_white(COLOURS, GREYS)),
    "CMYK": (saved(Image.fromarray(FLAT).convert("CMYK"), "JPEG", quality=100), FLAT),
    "AVIF": (saved(np.full((8, 8), 77, np.uint8), "AVIF", quality=100), np.full((8, 8), 77)),
    "BMP": (saved(COLOUR, "BMP"), COLOURS),
    "colour profile": (saved(COLOUR, icc_profile=swapped_red_and_blue()), COLOURS[..., ::-1]),
    "damaged profile and EXIF": (saved(COLOUR, icc_profile=b"junk", exif=b"junk"), COLOURS),
    "turned PNG": (saved(COLOUR, exif=exif(6)), np.rot90(COLOURS, -1)),
    "turned TIFF": (saved(COLOUR, "TIFF", exif=exif(8)), np.rot90(COLOURS)),
    "mirrored WebP": (saved(COLOUR, "WEBP", lossless=True, exif=exif(2)), COLOURS[:, ::-1]),
    "animated GIF": (saved(COLOUR, "GIF", **FRAMES), COLOURS),
    "animated WebP": (saved(COLOUR, "WEBP", lossless=True, **FRAMES), COLOURS),
    "APNG with a still": (saved(COLOUR, default_image=True, **FRAMES), 255 - COLOURS),
}


@pytest.mark.parametrize("name", CASES)
def test_an_image_has_the_pixels_that_a_viewer_shows(name):
    data, expected = CASES[name]
    pixels, expected = np.asarray(decode_image(data, 2048), float), np.atleast_3d(expected)
    assert pixels.shape[:2] == expected.shape[:2]
    assert np.abs(pixels - expected).max() <= (0 if "16-bit" in name else 1)


@pytest.mark.parametrize(("image_format", "tolerance"), [("BMP", 1), ("JPEG", 4)])
def test_a_large_image_is_shrunk_as_if_in_one_piece(image_format, tolerance):
    coarse = np.random.default_rng(0).integers(0, 256, (40, 70), np.uint8)
    image = Image.fromarray(coarse).resize((4101, 2101), Image.Resampling.BICUBIC)
    data = saved(image, image_format, exif=exif(6), quality=95)
    expected = np.asarray(image.resize((2048, 1050), Image.Resampling.LANCZOS), float)
    expected = np.rot90(expected, -1) if image_format == "JPEG" else expected
    assert np.abs(np.asarray(decode_image(data, 2048))[..., 0] - expected).max() <= tolerance


def test_the_largest_image_is_decoded_within_the_memory_limit():
    image = decode_image(png(6000, [b"\0\0\0\x33" * 6000] * 6000, 8, 6), 2048)
    assert image.getcolors() == [(2048 * 2048, (204, 204, 204))]


def test_a_small_file_that_takes_much_memory_is_refused():
    lossless = b"\x2f" + struct.pack("<I", 5999 | 5999 << 14) + b"\x88\x88\x08"
    webp = b"RIFF" + struct.pack("<I", 20) + b"WEBPVP8L" + struct.pack("<I", 8) + lossless
    with pytest.raises(ValueError, match="over 185 MB"):
        decode_image(webp, 2048)
    with pytest.raises(ValueError, match="side is over the limit"):
        decode_image(png(8_000_000, [bytes(1_000_000)], 1, 0), 2048)


def test_metadata_that_takes_much_memory_is_ignored():
    """Each of its 2,000 tags points to the same megabyte."""
    tags = b"".join(struct.pack("<HHII", 1000 + tag, 1, 10**6, 8) for tag in range(2000))
    data = saved(COLOUR, exif=b"II*\0\x08\0\0\0" + struct.pack("<H", 2000) + tags + bytes(10**6))
    assert decode_image(data, 2048).tobytes() == COLOUR.tobytes()
