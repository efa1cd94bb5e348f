"""Reads small text files as people save them."""

import codecs

from ..errors import InvalidInputError


def decode_text(content: bytes, source: str) -> str:
    """UTF-8, or the UTF-16 that Windows tools write with a byte-order mark."""
    encoding = (
        "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    )
    try:
        return content.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InvalidInputError(f"{source} is not UTF-8 (line {line}): save it as UTF-8") from None
