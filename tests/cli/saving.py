"""The ways in which editors and shells save the same text."""

SAVED = {
    "clean": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n \t\n")).encode(),
    "no final newline": lambda text: text.rstrip("\n").encode(),
    "all at once": lambda text: f"\n{text}".rstrip().replace("\n", "\r\n\r\n").encode("utf-8-sig"),
}
