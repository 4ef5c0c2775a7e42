"""Writes the tiles of x86-64 in assembly, for avx2.cpp or avx512.cpp to include. CMake runs it.

`gemm/tiles.h` is the same arithmetic in C++, and `gemm/tile.h` says what a tile is given. There
are over 1,000 tiles, of which most use every register. A compiler takes minutes over them.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from block_tiles import BlockTile, ScaledBlockTile, SplitBlockTile
from float_tile import FloatTile
from run_tiles import KQuantTile, RotatedTile
from tile import Tile
from variants import FORMATS, SETS, Format, InstructionSet

FAMILIES = {
    "floats": FloatTile,
    "blocks": BlockTile,
    "scaled_blocks": ScaledBlockTile,
    "split_blocks": SplitBlockTile,
    "k_quants": KQuantTile,
    "rotated": RotatedTile,
}


def heights(isa: InstructionSet, format: Format, is_wide: bool) -> range:
    """Floats need no wide tiles on AVX2, where the narrow ones reach the FMA peak."""
    if is_wide:
        return range(0) if isa.width == 32 and format.family == "floats" else range(5, 7)
    has_one_set_of_sums = format.family == "floats" or (format.family == "rotated" and isa.vnni)
    return range(1, 1 + (6 if isa.width == 32 else 12 if has_one_set_of_sums else 8))


def function_body(tile: Tile) -> str:
    text = "\\n".join([".intel_syntax noprefix", *tile.text(), ".att_syntax"])
    general = set(re.findall(r"r(?:[a-d]x|\d+)", text))
    clobbers = ", ".join(f'"{name}"' for name in [*sorted(general), "memory", "cc"])
    format = tile.format
    mask = 0xFFFF0000 if format.family == "floats" else (2**format.bits - 1) * 0x01010101
    constants = f"kTileConstants<{mask:#x}, {format.table or 'nullptr'}>"
    return f'asm volatile("{text}" : : "D"(&tile), "S"(&{constants}) : {clobbers}, VECTORS);'


def source(sets: list[InstructionSet]) -> Iterator[str]:
    names: dict[str, str] = {}  # by body, since many formats have the same wide tiles
    tables = []
    for isa in sets:
        halves = str(not isa.vnni).lower()
        tables.append(f"struct {isa.name} {{\n    static constexpr bool kHalves = {halves};")
        tables.append("    static constexpr GeneratedTiles kFormats[] = {")
        for format in FORMATS:
            kinds = []
            for is_wide in (False, True):
                functions = ["nullptr"] * 12
                for rows in (span := heights(isa, format, is_wide)):
                    tile = FAMILIES[format.family](isa, format, rows, is_wide)
                    name = f"{isa.name}_{format.name}_{'wide' * is_wide}{rows}"
                    functions[rows - 1] = names.setdefault(function_body(tile), name)
                kinds.append(f"{{{max(span, default=0)}, {{{', '.join(functions)}}}}}")
            sizes = f"{tile.row_bytes}, {tile.span_bytes}, {tile.header_bytes}, {tile.span_scales}"
            tables.append(f'        {{"{format.name}", {sizes}, {{{", ".join(kinds)}}}}},')
        tables.append("    };\n};")
    vectors = ", ".join(f'"xmm{index}"' for index in range(sets[0].width // 2))
    yield f"// Written by gemm/x86.\n#define VECTORS {vectors}"
    yield from (f"void {name}(Tile& tile) {{ {body} }}" for body, name in names.items())
    yield from tables


if __name__ == "__main__":
    Path(sys.argv[2]).write_text("\n".join(source(SETS[sys.argv[1]])) + "\n")
