"""GGUF's quantised types. Each cuts a row into blocks, which hold the codes and factors of 32 or 256 weights."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ....kernels.formats.coded import Encoded, Encoding, Factor

type _Unpacked = tuple[np.ndarray, ...]  # The codes, then each factor: [blocks, ...].


class BlockType(NamedTuple):
    encoding: Encoding
    weights: int
    size: int  # In bytes.
    unpack: Callable[[np.ndarray], _Unpacked]

    def decode(self, rows: np.ndarray) -> Encoded:
        """From bytes [outputs, whole blocks]."""
        codes, *factors = (array.reshape(len(rows), -1) for array in self.unpack(rows.reshape(-1, self.size)))
        return Encoded(self.encoding, codes, tuple(factors))


def _runs(blocks: np.ndarray, run: int) -> np.ndarray:
    """Each run of bytes as one item, which NumPy copies several times faster than a short row."""
    return blocks.view(f"V{run}")


def _field(blocks: np.ndarray, start: int, size: int) -> np.ndarray:
    return np.array(_runs(blocks[:, start : start + size], size)).view(np.uint8)


def _half(blocks: np.ndarray, start: int) -> np.ndarray:
    return np.array(blocks[:, start : start + 2].view("<f2"))


def _planes(packed: np.ndarray, bits: int, run: int, shift: int = 0) -> np.ndarray:
    """Of each run of bytes, the lowest `bits` of every byte, then the next, and so on; all shifted up by `shift`."""
    words, mask = packed.view(np.uint64), np.uint64(0x0101010101010101 * (2**bits - 1) << shift)
    planes = np.empty((packed.size // run, 8 // bits), f"V{run}")
    for plane in range(8 // bits):
        down = plane * bits - shift
        planes[:, plane] = _runs((words >> down if down >= 0 else words << -down) & mask, run).reshape(-1)
    return planes.view(np.uint8).reshape(len(packed), -1)


def _nibbles(blocks: np.ndarray, start: int) -> np.ndarray:
    return _planes(_field(blocks, start, 16), 4, 16)


def _five_bits(blocks: np.ndarray, start: int) -> np.ndarray:
    high = np.unpackbits(_field(blocks, start, 4).reshape(-1), bitorder="little").view(np.uint64) << 4
    return _nibbles(blocks, start + 4) | high.view(np.uint8).reshape(-1, 32)


def _two_levels(blocks: np.ndarray) -> _Unpacked:
    """A scale and a minimum for the block, each with 6-bit multipliers for eight runs. The minimum is subtracted."""
    scales, minima, rest = np.ascontiguousarray(_field(blocks, 4, 12).view(np.uint32).T)

    def six_bits(first: np.ndarray, low: np.ndarray) -> np.ndarray:
        return np.stack([first & 0x3F3F3F3F, low & 0x0F0F0F0F | first >> 2 & 0x30303030], 1).view(np.uint8)

    return _half(blocks, 0), six_bits(scales, rest), -_half(blocks, 2), six_bits(minima, rest >> 4)


def _q4_k(blocks: np.ndarray) -> _Unpacked:
    return _planes(_field(blocks, 16, 128), 4, 32), *_two_levels(blocks)


def _q5_k(blocks: np.ndarray) -> _Unpacked:
    return _planes(_field(blocks, 48, 128), 4, 32) | _planes(_field(blocks, 16, 32), 1, 32, 4), *_two_levels(blocks)


def _q6_k(blocks: np.ndarray) -> _Unpacked:
    codes = _planes(_field(blocks, 0, 128), 4, 64) | _planes(_field(blocks, 128, 64), 2, 32, 4)
    return codes, _half(blocks, 208), _field(blocks, 192, 16).view(np.int8)


_HALF, _TWO_LEVELS = (Factor("f16", 32),), (Factor("f16", 256), Factor("u8", 32))
_TYPES = (
    BlockType(Encoding("Q8_0", "u8", 128, _HALF), 32, 34, lambda b: (_field(b, 2, 32) ^ 128, _half(b, 0))),
    BlockType(Encoding("Q4_0", "u4", 8, _HALF), 32, 18, lambda b: (_nibbles(b, 2), _half(b, 0))),
    BlockType(Encoding("Q4_1", "u4", 0, _HALF, _HALF), 32, 20, lambda b: (_nibbles(b, 4), _half(b, 0), _half(b, 2))),
    BlockType(Encoding("Q5_0", "u5", 16, _HALF), 32, 22, lambda b: (_five_bits(b, 2), _half(b, 0))),
    BlockType(Encoding("Q5_1", "u5", 0, _HALF, _HALF), 32, 24, lambda b: (_five_bits(b, 4), _half(b, 0), _half(b, 2))),
    BlockType(Encoding("Q4_K", "u4", 0, _TWO_LEVELS, _TWO_LEVELS), 256, 144, _q4_k),
    BlockType(Encoding("Q5_K", "u5", 0, _TWO_LEVELS, _TWO_LEVELS), 256, 176, _q5_k),
    BlockType(Encoding("Q6_K", "u6", 32, (Factor("f16", 256), Factor("i8", 16))), 256, 210, _q6_k),
    BlockType(Encoding("MXFP4", "e2m1", 0, (Factor("e8m0", 32),)), 32, 17, lambda b: (_nibbles(b, 1), b[:, 0].copy())),
)
BLOCK_TYPES = {each.encoding.name: each for each in _TYPES}
