"""Decodes text files as editors and spreadsheets save them."""

import codecs

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)


def decode(data: bytes, encoding: str | None = None) -> str:
    """The text, with no byte-order mark and with "\\n" ending every line.

    Raises ValueError, worded to follow the file's name, if `data` is not text.
    """
    encoding = encoding or evident_encoding(data)
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeError:
        if encoding:
            raise ValueError(f"is not valid {encoding} text; save it again as UTF-8") from None
        text = data.decode("cp1252", "replace")
    if "\0" in text:
        raise ValueError("is not a text file")
    # Files that were joined have marks in the middle, and DOS tools end a file with Ctrl-Z.
    return text.replace("\ufeff", "").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def evident_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    even, odd = data[0:512:2], data[1:512:2]
    if odd.count(0) > len(odd) / 2 and 0 not in even:
        return "utf-16-le"
    if even.count(0) > len(even) / 2 and 0 not in odd:
        return "utf-16-be"
    return None
