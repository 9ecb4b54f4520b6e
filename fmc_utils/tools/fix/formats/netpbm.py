"""Edit PBM, PGM, PPM and PFM files, keeping their comments, encoding and maximum value."""

import re

import numpy as np

from fmc_utils.tools.fix.edit import EncodedFile, PixelEdit, UnsupportedEditError

SEPARATOR = rb"(?:\s|#[^\r\n]*+)++"
SIZE = re.compile(rb"P([1-6f])%b(\d+)%b(\d+)" % (SEPARATOR, SEPARATOR))
MAX_VALUE = re.compile(rb"%b([^\s#]+)" % SEPARATOR)
COMMENT = re.compile(rb"#[^\r\n]*")
BILEVEL_KINDS = b"14"
COLOR_KINDS = b"36"
TEXT_KINDS = b"123"
FLOAT_KIND = b"f"


def edit_pixels(content: bytes, edit: PixelEdit) -> EncodedFile:
    """Replace the raster, and the size in the header."""
    size = SIZE.match(content)
    if size is None:
        raise UnsupportedEditError(f"Its Netpbm variant {content[:2]!r} is unsupported.")
    kind = size[1]
    last_field = size if kind in BILEVEL_KINDS else MAX_VALUE.match(content, size.end())
    if last_field is None:
        raise UnsupportedEditError("Its header has no maximum value.")
    max_value = 1 if kind in BILEVEL_KINDS else float(last_field[1])
    raster_start = last_field.end() + 1
    raster = _edit_raster(content[raster_start:], kind, max_value, edit)
    width, height = edit.transform.output_size
    header = content[: size.start(2)] + b"%d" % width
    header += content[size.end(2) : size.start(3)] + b"%d" % height
    return EncodedFile(header + content[size.end() : raster_start] + raster)


def _edit_raster(raster: bytes, kind: bytes, max_value: float, edit: PixelEdit) -> bytes:
    width, height = edit.transform.source_size
    shape = (height, width, 3 if kind in COLOR_KINDS else 1)
    if kind in TEXT_KINDS:
        text = COMMENT.sub(b"", raster)
        tokens = re.findall(rb"\d" if kind in BILEVEL_KINDS else rb"\d+", text)
        pixels = np.array(tokens).astype(np.uint16).reshape(shape)
        rows = edit.apply(pixels, max_value).reshape(-1, shape[2]).tolist()
        return "".join(" ".join(map(str, row)) + "\n" for row in rows).encode()
    if kind in BILEVEL_KINDS:
        stored = np.frombuffer(raster, np.uint8, height * ((width + 7) // 8))
        bits = np.unpackbits(stored.reshape(height, -1), axis=1, count=width)
        edited = np.packbits(edit.apply(bits, max_value), axis=1)
    elif kind == FLOAT_KIND:  # bottom row first; the sign of the scale gives the byte order
        stored = np.frombuffer(raster, "<f4" if max_value < 0 else ">f4", width * height)
        edited = edit.apply(stored.reshape(shape)[::-1])[::-1].astype(stored.dtype)
    else:
        stored = np.frombuffer(raster, ">u2" if max_value > 255 else "u1", int(np.prod(shape)))
        edited = edit.apply(stored.reshape(shape), max_value).astype(stored.dtype)
    trailer = raster[stored.nbytes :]
    if trailer.lstrip().startswith(b"P"):
        raise UnsupportedEditError("It has several images, which may need different angles.")
    return edited.tobytes() + trailer
