"""Decodes a client's image to the RGB pixels that a viewer shows, in a subprocess.

A small file can make a decoder take gigabytes or minutes, through its pixels or its metadata, so
the operating system limits the subprocess. This file is its program, and imports only Pillow.
"""

import contextlib
import io
import math
import resource
import signal
import subprocess
import sys

from PIL import ExifTags, Image, ImageChops, ImageCms, UnidentifiedImageError

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
MAX_PIXELS = 6000 * 6000
MAX_SIDE = 65_535
MAX_MEMORY_BYTES = 185_000_000
MAX_CPU_S = 10
MAX_UNSHRUNK_PIXELS = 4096 * 2048  # The image processor makes several copies of what it is given.
BAND_PIXELS = 200_000
LANCZOS_RADIUS = 3
REFUSED = 3  # the exit status with which the subprocess reports a bad image
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
TOO_MUCH_MEMORY = f"decoding it takes over {MAX_MEMORY_BYTES // 10**6} MB: send a smaller image"


def decode_image(data: bytes, longest_edge: int) -> Image.Image:
    """Shrinks an image of over `MAX_UNSHRUNK_PIXELS` to `longest_edge`. Raises `ValueError`."""
    done = subprocess.run(
        [sys.executable, "-P", __file__, str(longest_edge), str(len(data))],
        input=data,
        capture_output=True,
        start_new_session=True,  # It must survive a SIGTERM to the group while the server drains.
    )
    if done.returncode == REFUSED:
        raise ValueError(done.stdout.decode())
    if done.returncode == -signal.SIGPROF:
        raise ValueError(f"decoding it takes over {MAX_CPU_S} s")
    if done.returncode:
        raise ValueError(f"it crashes the decoder, or {TOO_MUCH_MEMORY}")
    width, height = map(int, done.stdout[: (end := done.stdout.index(b"\n"))].split())
    return Image.frombytes("RGB", (width, height), memoryview(done.stdout)[end + 1 :])


class _Colours:
    """Converts parts of one image to 8-bit sRGB, on a white background."""

    def __init__(self, image: Image.Image, stored_as: object) -> None:
        self._deep = image.mode[0] in "IF"
        self._black, self._white = _levels(image) if self._deep else (0.0, 255.0)
        self._transparent = image.info.get("transparency")
        # Pillow scales a PNG's pixels to 8 bits, but not its transparent colour.
        if isinstance(self._transparent, tuple) and stored_as == "RGB;16B":
            self._transparent = tuple(it >> 8 for it in self._transparent)
        elif isinstance(self._transparent, int) and stored_as in ("L;2", "L;4"):
            self._transparent = min(255, self._transparent * (85 if stored_as == "L;2" else 17))
        self._mode = "CMYK" if image.mode == "CMYK" else Image.getmodebase(image.mode)
        self._mode = "RGB" if self._mode == "P" else self._mode
        self._to_srgb = _srgb_transform(image.info.get("icc_profile"), self._mode)

    def convert(self, part: Image.Image) -> Image.Image:
        alpha = None
        if self._deep:
            part, alpha = self._to_8_bits(part)
        elif part.has_transparency_data:
            if self._transparent is not None:
                part.info["transparency"] = self._transparent
            alpha = (part := part.convert("RGBA")).getchannel("A")
        if self._to_srgb:
            part = self._to_srgb.apply(part.convert(self._mode))
        part = part.convert("RGB")
        if alpha:
            part.paste("white", mask=ImageChops.invert(alpha))
        return part

    def _to_8_bits(self, part: Image.Image) -> tuple[Image.Image, Image.Image | None]:
        """Returns the grey levels and the alpha. Pillow's own conversion clips at 255."""
        if part.mode.startswith("I;16"):
            part = part.convert("I")
        scale = 255 / (self._white - self._black)
        grey = part.convert("F").point(lambda it: it * scale + (0.5 - self._black * scale))
        alpha = None
        if self._transparent is not None:
            alpha = part.point([255 * (it != self._transparent) for it in range(1 << 16)], "L")
        return grey.convert("L"), alpha


def _levels(image: Image.Image) -> tuple[float, float]:
    """Black and white. 32-bit files do not state them, so take the smallest usual range."""
    if image.mode.startswith("I;16"):
        return 0, 65_535
    low, high = image.getextrema()
    assert not isinstance(low, tuple) and not isinstance(high, tuple)
    if not math.isfinite(high - low):
        raise ValueError("some of its pixels are not finite")
    usual = (1, 255, 65_535) if image.mode == "F" else (255, 65_535)
    return min(0, low), next((white for white in usual if high <= white), high)


def _srgb_transform(icc_profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Viewers ignore a profile that is damaged, or is for another colour space."""
    with contextlib.suppress(ImageCms.PyCMSError, OSError, TypeError):
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile or b""))
        if not ImageCms.getProfileDescription(profile).startswith("sRGB"):
            return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    return None


def _target_size(size: tuple[int, int], longest_edge: int) -> tuple[int, int]:
    if math.prod(size) <= MAX_UNSHRUNK_PIXELS or max(size) <= longest_edge:
        return size
    short = max(1, min(size) * longest_edge // max(size))
    short += short % 2  # as Idefics3's processor rounds, so that it need not resize again
    return (longest_edge, short) if size[0] >= size[1] else (short, longest_edge)


def _render(
    image: Image.Image, colours: _Colours, *, extent: tuple[float, float], size: tuple[int, int]
) -> Image.Image:
    """Converts and resizes a band of rows at a time, so that the whole image is never copied."""
    result, scale = Image.new("RGB", size), extent[1] / size[1]
    margin = 0 if size == image.size else math.ceil(LANCZOS_RADIUS * scale)
    rows = max(1, min(size[1], int(BAND_PIXELS / image.width / scale)))
    for top in range(0, size[1], rows):
        bottom = min(top + rows, size[1])
        first = max(0, int(top * scale) - margin)
        last = min(image.height, math.ceil(bottom * scale) + margin)
        band = colours.convert(image.crop((0, first, image.width, last)))
        box = (0, top * scale - first, extent[0], min(bottom * scale, last) - first)
        result.paste(band.resize((size[0], bottom - top), Image.Resampling.LANCZOS, box), (0, top))
    return result


def _view(image: Image.Image, longest_edge: int) -> Image.Image:
    if max(image.size) > MAX_SIDE:
        raise ValueError(f"a side is over the limit of {MAX_SIDE:,} pixels")
    stored_as = image.tile[0].args if image.format == "PNG" and image.tile else None  # type: ignore[attr-defined]
    if image.info.get("default_image"):  # An APNG's still image, which is no part of its animation.
        image.seek(1)
    size = _target_size(image.size, longest_edge)
    drafted = image.draft(None, size)  # A JPEG can be decoded at a fraction of its size.
    image.load()
    if drafted:
        extent = drafted[1][2:]  # Its last row and column may be only partly in the picture.
    else:  # Loading a TIFF turns it upright, which may swap its sides.
        extent, size = image.size, _target_size(image.size, longest_edge)
    orientation = None
    with contextlib.suppress(Exception):  # Viewers ignore damaged EXIF data.
        orientation = UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    result = _render(image, _Colours(image, stored_as), extent=extent, size=size)
    image.close()
    return result if orientation is None else result.transpose(orientation)


def _decode(file: io.BytesIO, longest_edge: int) -> Image.Image:
    try:
        return _view(Image.open(file, formats=FORMATS), longest_edge)
    except Image.DecompressionBombError:
        raise ValueError(f"it is over the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise ValueError(f"it is none of {', '.join(FORMATS)}") from None
    except MemoryError:
        raise ValueError(TOO_MUCH_MEMORY) from None
    except (OSError, EOFError, RuntimeError) as error:  # Decoders report both causes alike.
        raise ValueError(f"it is damaged ({error}), or {TOO_MUCH_MEMORY}") from None


def main() -> None:
    """The subprocess: reads a file, and writes a line with the size and then the pixels."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_S)
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow warns at this, and refuses twice as many.
    longest_edge, length = map(int, sys.argv[1:])
    try:
        image = _decode(io.BytesIO(sys.stdin.buffer.read(length)), longest_edge)
    except Exception as error:  # Each decoder has errors of its own.
        print(str(error)[:300], end="")
        sys.exit(REFUSED)
    sys.stdout.buffer.write(b"%d %d\n" % image.size)
    sys.stdout.buffer.write(image.tobytes())


if __name__ == "__main__":
    main()
