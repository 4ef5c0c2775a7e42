"""Rewrites the GGUF types that have no kernel of their own in formats that have, with no rounding.

The IQ1 to IQ3 types store an index into a grid for each four or eight weights. Looking that up in
a kernel would cost more than the products, so each weight gets an index of its own, into the few
levels that its type has. `csrc/quant/codebooks.h` has those formats.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftline.checkpoint.tensors import BLOCK_TYPES, as_f32

_Bytes = NDArray[np.uint8]
_Integers = NDArray[Any]


class Recoding(NamedTuple):
    format: str
    convert: Callable[[_Bytes], list[_Integers]]
    """From the file's blocks, one in each row, to the parts of the format's."""
    factor: float = 1
    """The file's weights are this times the format's."""


def recoded(rows: _Bytes, dtype: str) -> _Bytes:
    blocks = rows.reshape(-1, BLOCK_TYPES[dtype].nbytes)
    parts = [part.view(np.uint8) for part in RECODINGS[dtype].convert(blocks)]
    return np.concatenate(parts, axis=1).reshape(len(rows), -1)


def _fields(words: _Integers, bits: int, count: int) -> _Integers:
    """Splits each word of each row into `count` numbers, from its lowest bits up."""
    shifts = (bits * np.arange(count)).astype(words.dtype)
    fields: _Integers = words[..., None] >> shifts & (1 << bits) - 1
    return fields.reshape(len(words), -1)


def _odd(numbers: _Integers, repeats: int = 1) -> _Bytes:
    scales: _Bytes = (2 * numbers + 1).astype(np.uint8).repeat(repeats, axis=1)
    return scales


def _packed(codes: _Integers) -> _Integers:
    """Makes each row of four or eight codes one number, so that a look-up moves them together."""
    return np.ascontiguousarray(codes, np.uint8).view(f"u{codes.shape[1]}").ravel()


def _grid(dtype: str) -> NDArray[np.float32]:
    from gguf import quants

    kind = getattr(quants, dtype)
    kind.init_grid()
    grid: NDArray[np.float32] = kind.grid.reshape(kind.grid_shape)
    return grid


@cache
def _magnitudes(dtype: str) -> _Integers:
    grid = _grid(dtype)
    return _packed(np.searchsorted(np.unique(grid), grid))


@cache
def _signs(sign_bit: int, has_parity: bool) -> _Integers:
    """With `has_parity` a file stores seven signs, and the eighth makes the minus signs even."""
    bits = _fields(np.arange(256)[:, None], 1, 8)
    if has_parity:
        bits[:, 7] = bits[:, :7].sum(axis=1) % 2
    return _packed(bits * sign_bit)


def _codes(dtype: str, indices: _Integers, signs: _Integers) -> _Integers:
    by_signs = _signs(8 if dtype.startswith("IQ3") else 4, dtype.endswith("XS"))
    codes: _Integers = _magnitudes(dtype).take(indices).view(np.uint64) | by_signs.take(signs)
    return codes


def _iq3_s(blocks: _Bytes) -> list[_Integers]:
    scale, low, high, signs, groups = np.hsplit(blocks, [2, 66, 74, 106])
    indices = np.unpackbits(high, axis=1, bitorder="little").astype(np.uint16) << 8 | low
    return [scale, _odd(_fields(groups, 4, 2)), _codes("IQ3_S", indices, signs)]


def _iq3_xxs(blocks: _Bytes) -> list[_Integers]:
    words = blocks[:, 66:].view(np.uint32)
    codes = _codes("IQ3_XXS", blocks[:, 2:66], _fields(words, 7, 4))
    return [blocks[:, :2], _odd(words >> 28), codes]


def _iq2_s(blocks: _Bytes) -> list[_Integers]:
    scale, low, signs, high, groups = np.hsplit(blocks, [2, 34, 66, 74])
    indices = _fields(high, 2, 4).astype(np.uint16) << 8 | low
    return [scale, _odd(_fields(groups, 4, 2)), _codes("IQ2_S", indices, signs)]


def _iq2_xs(blocks: _Bytes) -> list[_Integers]:
    words = blocks[:, 2:66].view(np.uint16)
    codes = _codes("IQ2_XS", words & 511, words >> 9)
    return [blocks[:, :2], _odd(_fields(blocks[:, 66:], 4, 2)), codes]


def _iq2_xxs(blocks: _Bytes) -> list[_Integers]:
    words = blocks[:, 2:].view(np.uint32)
    codes = _codes("IQ2_XXS", _fields(words[:, ::2], 8, 4), _fields(words[:, 1::2], 7, 4))
    return [blocks[:, :2], _odd(words[:, 1::2] >> 28, 2), codes]


@cache
def _shifted_ternary() -> _Integers:
    """IQ1's grid of -1, 0 and 1 plus an eighth, and then the same less an eighth."""
    eighths = 8 * np.concatenate([_grid("IQ1_S") + 1 / 8, _grid("IQ1_S") - 1 / 8])
    return _packed(np.searchsorted([1, 7, 9], abs(eighths)) + 4 * (eighths < 0))


def _iq1_s(blocks: _Bytes) -> list[_Integers]:
    words = blocks[:, 34:].view(np.uint16)
    indices = blocks[:, 2:34] | _fields(words, 3, 4) << 8 | (words >> 15).repeat(4, axis=1) << 11
    return [blocks[:, :2], _odd(words >> 12 & 7, 2), _shifted_ternary().take(indices)]


def _iq1_m(blocks: _Bytes) -> list[_Integers]:
    words = blocks[:, 48:].view(np.uint16)
    scale = (words >> 12 << 4 * np.arange(4)).sum(axis=1, keepdims=True).astype(np.uint16)
    indices = _fields(blocks[:, 32:48], 4, 2).astype(np.uint16) << 8 | blocks[:, :32]
    return [scale, _odd(_fields(words, 3, 4)), _shifted_ternary().take(indices)]


def _nvfp4(blocks: _Bytes) -> list[_Integers]:
    """An E4M3 float, moved up by seven bits, is the f16 that is 256 times smaller."""
    scales = np.where(blocks[:, :4] == 0x7F, 0, (blocks[:, :4] & 0x7F).astype(np.uint16) << 7)
    nibbles = blocks[:, 4:].view(np.uint64).reshape(-1, 2)
    # The parser keeps the low four bits of each byte.
    return [scales.reshape(-1, 2), np.stack([nibbles, nibbles >> 4], axis=2).reshape(-1, 4)]


def _tq2_0(blocks: _Bytes) -> list[_Integers]:
    """As Q2_K, which packs its levels alike: scale * level - scale."""
    return [np.full((len(blocks), 16), 0x11, np.uint8), blocks, blocks[:, -2:]]


def _tq1_0(blocks: _Bytes) -> list[_Integers]:
    unscaled = blocks.copy()
    unscaled[:, -2:].view(np.float16)[:] = 1
    levels = (as_f32(unscaled, "TQ1_0") + 1).astype(np.uint8).reshape(-1, 2, 4, 32)
    pairs = np.bitwise_or.reduce(levels << np.arange(0, 8, 2, dtype=np.uint8)[:, None], axis=2)
    return _tq2_0(np.hstack([pairs.reshape(-1, 64), blocks[:, -2:]]))


def _q1_0(blocks: _Bytes) -> list[_Integers]:
    """As four blocks of Q4_0, with the levels 7 and 9."""
    levels = 7 + 2 * np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").reshape(-1, 32)
    return [blocks[:, :2].repeat(4, axis=0), levels[:, :16] | levels[:, 16:] << 4]


RECODINGS = {
    "IQ3_S": Recoding("iq3_s_codes", _iq3_s),
    "IQ3_XXS": Recoding("iq3_xxs_codes", _iq3_xxs, 1 / 2),
    "IQ2_S": Recoding("iq2_codes", _iq2_s, 1 / 8),
    "IQ2_XS": Recoding("iq2_codes", _iq2_xs, 1 / 8),
    "IQ2_XXS": Recoding("iq2_codes", _iq2_xxs, 1 / 8),
    "IQ1_M": Recoding("iq1_codes", _iq1_m, 1 / 8),
    "IQ1_S": Recoding("iq1_codes", _iq1_s, 1 / 8),
    "NVFP4": Recoding("nvfp4_codes", _nvfp4, 256 / 2),  # its levels are doubled, to be whole
    "TQ2_0": Recoding("Q2_K", _tq2_0),
    "TQ1_0": Recoding("Q2_K", _tq1_0),
    "Q1_0": Recoding("Q4_0", _q1_0),
}
