"""Megatron's format, with a mask."""

import array
import struct
from collections.abc import Iterable
from typing import BinaryIO

# Megatron's codes, and its limit for 16 bits.
UINT16, INT32, UINT16_VOCABULARY = 8, 4, 65500


class TokenWriter:
    def __init__(self, tokens: BinaryIO, mask: BinaryIO, vocabulary: int) -> None:
        self.tokens = tokens
        self.mask = mask
        self.dtype, self.typecode = (
            (UINT16, "H") if vocabulary < UINT16_VOCABULARY else (INT32, "i")
        )
        self.lengths = array.array("i")

    def add(self, parts: Iterable[list[int]], targets: Iterable[bool] = ()) -> None:
        """A sequence's length has 31 bits, so each part of a document is one."""
        for part in filter(None, parts):
            self.tokens.write(array.array(self.typecode, part).tobytes())
            self.lengths.append(len(part))
        self.mask.write(bytes(targets))

    def index(self, document_ends: "array.array[int]") -> bytes:
        offsets = array.array("q")
        offset = 0
        for length in self.lengths:
            offsets.append(offset)
            offset += length * array.array(self.typecode).itemsize
        counts = struct.pack("<QBQQ", 1, self.dtype, len(self.lengths), len(document_ends))
        arrays = (self.lengths, offsets, document_ends)
        return b"MMIDIDX\0\0" + counts + b"".join(each.tobytes() for each in arrays)
