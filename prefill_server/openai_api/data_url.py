"""Decodes the `data:` URL of an image, however its client spelled the base64."""

import binascii
from urllib.parse import unquote_to_bytes

from common.errors import invalid_field

FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
WHITESPACE = b" \t\r\n\f"
MAX_HEAD_CHARACTERS = 1024
SLICE_CHARACTERS = 64 << 10  # Other threads run between slices.


def decode(url: str) -> bytes:
    """Takes either alphabet, with or without padding, line breaks and percent escapes."""
    comma = url.find(",", 0, MAX_HEAD_CHARACTERS)
    head = "".join(url[: max(0, comma)].lower().split())
    if not (head.startswith("data:") and head.endswith(";base64")):
        raise invalid_field("image_url must be a base64 data URL: the server fetches nothing")
    digits, start = bytearray(), comma + 1
    while start < len(url):
        end = start + SLICE_CHARACTERS
        if (escape := url.find("%", end - 2, end)) >= 0:
            end = escape
        digits += unquote_to_bytes(url[start:end]).translate(FROM_URL_SAFE, WHITESPACE)
        start = end
    digits = digits.rstrip(b"=")
    digits += b"=" * (-len(digits) % 4)
    try:
        return binascii.a2b_base64(digits, strict_mode=True)
    except binascii.Error as error:
        raise invalid_field(f"image_url is not base64: {error}") from None
