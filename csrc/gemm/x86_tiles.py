"""Writes the tiles of x86-64 in assembly, as a header for avx2.cpp or avx512.cpp. CMake runs it.

`tiles.h` is the same arithmetic in C++, and `tile.h` says what a tile is given. There are about a
thousand tiles, of which most use every register. A compiler takes minutes over them, and spills.
"""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

BLOCK, LINE = 32, 64  # inputs, and bytes

# The general registers. Those of MEMBERS start as Tile's first members.
WEIGHTS, PLANE, AHEAD, STEP = "rax", "r8", "rbx", "r10"
SCALES, INPUTS, SUMS, SPANS = "r11", "rdx", "r12", "r13"
MEMBERS = WEIGHTS, PLANE, AHEAD, STEP, SCALES, INPUTS, SUMS, SPANS
TILE, CONSTANTS, COUNTER, WORDS, THREE_PLANES, FIVE_PLANES = "rdi", "rsi", "rcx", "r14", "r9", "r15"
# The rest of Tile, and how its scratch is used.
NEXT_HEADER, STRIPE_STRIDE = f"[{TILE}+32]", f"[{TILE}+64]"
SPARE_WORD = f"dword ptr [{TILE}+128]"
TOTALS, OWN_SCALES = f"{TILE}+{3 * LINE}", f"{TILE}+{27 * LINE}"
PLANES = ("", f"+{PLANE}", f"+{PLANE}*2", f"+{THREE_PLANES}", f"+{PLANE}*4", f"+{FIVE_PLANES}")


@dataclass(frozen=True)
class InstructionSet:
    name: str
    width: int  # of a vector, in bytes
    vnni: bool
    distance: int  # of the prefetch, in bytes of each plane
    through_l2: bool = False


# The distances are the best on Zen 3 with AVX2, and on Zen 5 with AVX-512.
SETS = {
    "avx2": [InstructionSet("Avx2", 32, False, 1280), InstructionSet("AvxVnni", 32, True, 1280)],
    "avx512": [
        InstructionSet("Avx512Bw", 64, False, 1792),
        InstructionSet("Avx512Vnni", 64, True, 1792),
        InstructionSet("Avx512Amd", 64, True, 1792, through_l2=True),
    ],
}
# L2 can wait for more lines than L1 can. On Zen 4, fetching into L2 from far ahead and from there
# into L1 just in time makes a pass of up to four tokens 1.1 to 1.4 times as fast. It changes
# nothing on Zen 5, and on Ice Lake one token runs at 0.82 to 0.87 times the speed.
INTO_L2, FROM_L2 = 4096, 384


@dataclass(frozen=True)
class Format:
    """As in quant/. A mistake here fails a static assertion or the kernels' self-check."""

    name: str
    family: str
    bits: int
    has_zero: bool = False
    has_minimums: bool = False
    group: int = BLOCK
    group_bits: int = 0
    table: str = ""
    has_byte_levels: bool = False


FORMATS = [
    Format("f32", "floats", 32),
    Format("f16", "floats", 16),
    Format("bf16", "floats", 16),
    Format("w8a8", "rotated", 8, has_zero=True),
    Format("w6a8", "rotated", 6, has_zero=True, has_minimums=True),
    Format("w5a8", "rotated", 5, has_zero=True, has_minimums=True),
    Format("w4a8", "rotated", 4, has_minimums=True),
    Format("Q8_0", "blocks", 8, has_zero=True, has_byte_levels=True),
    Format("Q4_0", "blocks", 4, has_zero=True),
    Format("Q4_1", "blocks", 4, has_minimums=True),
    Format("Q5_0", "blocks", 5, has_zero=True),
    Format("Q5_1", "blocks", 5, has_zero=True, has_minimums=True),
    Format("IQ4_NL", "blocks", 4, has_zero=True, table="kNonLinearLevels", has_byte_levels=True),
    Format(
        "IQ4_XS",
        "scaled_blocks",
        4,
        has_zero=True,
        group_bits=6,
        table="kNonLinearLevels",
        has_byte_levels=True,
    ),
    Format("MXFP4", "blocks", 4, has_zero=True, table="kFp4Levels"),
    Format("Q2_K", "k_quants", 2, has_minimums=True, group=16, group_bits=4),
    Format("Q3_K", "k_quants", 3, has_zero=True, group=16, group_bits=6),
    Format("Q4_K", "k_quants", 4, has_minimums=True, group_bits=6),
    Format("Q5_K", "k_quants", 5, has_minimums=True, group_bits=6),
    Format("Q6_K", "k_quants", 6, has_zero=True, group=16, group_bits=8),
]


def pieces_of(bits: int, level: int) -> list[tuple[int, int]]:
    """The words that hold one of eight levels, and their shifts. See quant/levels.h."""
    whole, spare = divmod(8, bits)
    if level < whole * bits:
        return [(level // whole, level % whole * bits)]
    firsts = ((word, (level - whole * bits) * bits - word * spare) for word in range(bits))
    return [(word, 8 - bits - first) for word, first in firsts if -bits < first < spare]


class Tile:
    """Writes one tile. Each row has a vector of dots for each vector of weights."""

    span = BLOCK
    """The inputs of one span of activations."""
    span_bytes: int
    header_bytes: int
    """Of a panel, for each span of weights."""
    span_scales: int
    """Lines of unpacked scales, for each panel and span."""
    stripe = 256

    def __init__(self, isa: InstructionSet, format: Format, rows: int, is_wide: bool) -> None:
        self.isa, self.format, self.is_wide = isa, format, is_wide
        self.parts = LINE // isa.width  # vectors to a panel
        self.rows, self.vectors = range(rows), range(4 if is_wide and self.parts == 1 else 2)
        self.planes = format.bits if format.bits < 8 else 4
        self.slice_bytes = format.bits * LINE // self.planes
        self.lines: list[str] = []
        self._free = [f"{'zy'[self.parts - 1]}mm{index}" for index in range(32 // self.parts)]
        self._held_constants: dict[int, str] = {}
        self._prologue: list[str] = []
        self.input, self.spare, *self.weights = self.take(2 + len(self.vectors))
        self.dots = [self.take(len(self.vectors)) for _ in self.rows]

    @property
    def row_bytes(self) -> int:
        return -(-self.stripe // self.span * self.span_bytes // LINE) * LINE

    def write_body(self) -> None:
        raise NotImplementedError

    def text(self) -> list[str]:
        self.write_body()
        body = "\n".join(self.lines)
        members = enumerate(MEMBERS)
        loads = [f"mov {name}, [{TILE}+{8 * at}]" for at, name in members if name in body]
        multiples = {THREE_PLANES: 2, FIVE_PLANES: 4}
        planes = [f"lea {to}, [{PLANE}+{PLANE}*{by}]" for to, by in multiples.items() if to in body]
        return [*loads, *planes, *self._prologue, *self.lines, "vzeroupper"]

    def take(self, count: int) -> list[str]:
        return [self._free.pop(0) for _ in range(count)]

    def emit(self, instruction: str, *operands: object) -> None:
        if instruction in ("vpand", "vpor", "vpxor") and self.parts == 1:
            instruction += "d"
        self.lines.append(f"{instruction} {', '.join(map(str, operands))}")

    @contextmanager
    def loop(self, counter: str, count: int | None = None) -> Iterator[None]:
        if count:
            self.emit("mov", counter, count)
        label = len(self.lines)  # 1b would be a binary number, so it ends in 2
        self.lines += [".p2align 4", f"{label}2:"]
        yield
        self.lines += [f"dec {counter}", f"jnz {label}2b"]

    def next_span(self, passed: int) -> None:
        """Moves INPUTS on, which has `passed` bytes of the span behind it. A wide tile has one
        stripe."""
        spans = self.stripe // self.span
        self.emit("add", INPUTS, self.span_bytes - passed)
        if self.is_wide:
            return
        if spans > 1:  # the word comes round to zero after each stripe
            self._prologue.append(f"mov {SPARE_WORD}, 0")
            self.lines += [f"sub {SPARE_WORD}, {-(2**32) // spans}", "jnz 4f"]
        self.emit("add", INPUTS, STRIPE_STRIDE)
        self.emit("sub", INPUTS, spans * self.span_bytes)
        self.lines.append("4:")

    def stored_constant(self, index: int) -> str:
        return f"[{CONSTANTS}+{index * LINE}]"

    def constant(self, index: int) -> str:
        """One of TileConstants. It stays in memory where registers are scarce."""
        place = self.stored_constant(index)
        if index not in self._held_constants and self._free:
            (self._held_constants[index],) = self.take(1)
            self._prologue.append(f"vmovups {self._held_constants[index]}, {place}")
        return self._held_constants.get(index, place)

    def each_dot(self) -> Iterator[tuple[int, int, str]]:
        return ((row, at, dot) for row in self.rows for at, dot in enumerate(self.dots[row]))

    def in_memory(self, base: str, row: int, vector: int) -> str:
        return f"[{base}+{(row * len(self.vectors) + vector) * self.isa.width}]"

    def broadcast(self, to: str, row: int, offset: int, base: str = INPUTS) -> str:
        self.emit("vpbroadcastd", to, f"dword ptr [{base}{row * self.row_bytes + offset:+}]")
        return to

    def fetch(self, line: int, offset: int, near: str | None) -> None:
        """Fetches the `line`th line that lies ahead, taking the planes in turn. `near` follows the
        weights in the first plane, if they are to come through L2."""
        plane, offset = PLANES[line % self.planes], offset + line // self.planes * LINE
        if near and self.isa.through_l2:
            self.emit("prefetcht1", f"[{AHEAD}{plane}+{offset + INTO_L2}]")
            self.emit("prefetcht0", f"[{near}{plane}+{offset + FROM_L2}]")
        else:
            self.emit("prefetcht0", f"[{AHEAD}{plane}+{offset + self.isa.distance}]")

    def load_expanded(self, index: int) -> None:
        for vector, weights in enumerate(self.weights):
            self.emit("vmovups", weights, self.in_memory(WEIGHTS, index, vector))

    def advance(self, inputs: int, expanded_rows: int) -> None:
        """Moves on in the weights, and fetches a wide tile's part of the next stripe."""
        if self.is_wide:
            for plane in PLANES[: self.planes]:
                self.emit("prefetcht1", f"[{AHEAD}{plane}]")
            self.emit("add", WEIGHTS, expanded_rows * len(self.vectors) * self.isa.width)
        self.emit("lea", AHEAD, f"[{AHEAD}+{STEP}*{inputs // 8}]")


class FloatTile(Tile):
    """A turn of its loop is one slice. A whole block is 5 to 10% slower on Zen 5 and on Skylake."""

    span_bytes, span_scales, header_bytes, stripe = 4 * BLOCK, 0, 0, 128

    def write_body(self) -> None:
        for row, vector, dot in self.each_dot():
            self.emit("vmovups", dot, self.in_memory(SUMS, row, vector))
        block_bytes = 2 // self.parts * self.slice_bytes
        # Tall tiles have no slots to spare for a second prefetch.
        near = WORDS if self.isa.through_l2 and len(self.rows) <= 8 and not self.is_wide else None
        if near:
            self.emit("mov", near, WEIGHTS)
        with self.loop(SPANS):
            with self.loop(COUNTER, 4):
                self.add_slice(block_bytes // LINE, near)
                self.advance(8, 8)
                self.emit("add", INPUTS, self.span_bytes // 4)
                if near:
                    self.emit("add", near, block_bytes // 4)
                if not self.is_wide:
                    self.emit("add", WEIGHTS, PLANE)
            if not self.is_wide:
                self.emit("sub", WEIGHTS, THREE_PLANES)
                self.emit("sub", WEIGHTS, PLANE)
                self.emit("add", WEIGHTS, block_bytes)
            self.next_span(self.span_bytes)
        for row, vector, dot in self.each_dot():
            self.emit("vmovups", self.in_memory(SUMS, row, vector), dot)

    def add_slice(self, lines: int, near: str | None) -> None:
        for index in range(8):
            if self.is_wide:
                self.load_expanded(index)
            else:
                for line in range(index * lines // 8, (index + 1) * lines // 8):
                    self.fetch(line, 0, near)
                self.load_stored(index)
            for row in self.rows:
                self.broadcast(self.input, row, 4 * index)
                for dot, weights in zip(self.dots[row], self.weights, strict=True):
                    self.emit("vfmadd231ps", dot, weights, self.input)

    def load_stored(self, index: int) -> None:
        if self.format.name == "bf16":
            self.emit("vmovups", self.spare, f"[{WEIGHTS}+{index * self.isa.width}]")
            self.emit("vpslld", self.weights[0], self.spare, 16)
            self.emit("vpand", self.weights[1], self.spare, self.constant(0))
            return
        line = self.slice_bytes // 8
        for vector, weights in enumerate(self.weights):
            offset = index * line + vector * (self.slice_bytes if self.parts == 1 else line // 2)
            instruction = "vmovups" if self.format.bits == 32 else "vcvtph2ps"
            self.emit(instruction, weights, f"[{WEIGHTS}+{offset}]")


class IntegerTile(Tile):
    """Without VNNI a dot is two sums of 16 bits, which take two instructions for 32 products."""

    words: int
    """Of an InputSpan."""
    MASK, ONES, TABLE, BIAS, ONE, MIDDLES, SIXTEEN = range(7)

    def __init__(self, isa: InstructionSet, format: Format, rows: int, is_wide: bool) -> None:
        super().__init__(isa, format, rows, is_wide)
        # On AVX-512 a stored word serves several quads, so each panel's has a register.
        is_kept = self.parts == 1 and format.bits in (2, 3, 4) and not is_wide
        self.word_registers = self.take(2) if is_kept else [self.spare] * 2
        self.loaded: dict[str, str] = {}

    @property
    def span_bytes(self) -> int:
        return self.span + 8 + 4 * self.words

    @property
    def has_halves(self) -> bool:
        return not self.isa.vnni and not self.format.has_byte_levels

    @property
    def panel_scales(self) -> int:
        return self.span_scales * (self.stripe // self.span if self.is_wide else 1)

    def second_sums(self, base: str) -> list[list[str]]:
        """In registers, as far as those go after the constants and the stored words."""
        reserved = (self.format.bits < 8 and not self.is_wide) + bool(self.format.table)
        reserved += self.format.has_byte_levels and not self.isa.vnni
        return [
            [
                self.take(1)[0] if len(self._free) > reserved else self.in_memory(base, row, at)
                for at in self.vectors
            ]
            for row in self.rows
        ]

    def move(self, to: str, value: str) -> None:
        if to != value:
            self.emit("vmovups", to, value)

    def scale(self, vector: int, line: int) -> str:
        panel, part = divmod(vector, self.parts)
        line += panel * self.panel_scales
        return f"[{SCALES}{line * LINE + part * self.isa.width:+}]"

    def load_scales(self, line: int) -> None:
        for vector, weights in enumerate(self.weights):
            self.move(weights, self.scale(vector, line))

    def header(self, vector: int, offset: int, item_bytes: int) -> str:
        """A vector's part of the items at `offset` in its panel's header, which COUNTER holds."""
        panel, part = divmod(vector, self.parts)
        return f"[{COUNTER}+{panel * self.header_bytes + offset + part * 8 * item_bytes}]"

    def unpack_header(self, vector: int) -> None:
        """Does the format's unpack_header. Dots and weights are free for it."""
        raise NotImplementedError

    def start_span(self) -> None:
        """A wide tile is given its scales unpacked."""
        if self.is_wide:
            return
        self.emit("mov", COUNTER, NEXT_HEADER)
        self.emit("lea", SCALES, f"[{OWN_SCALES}]")
        for vector in self.vectors:
            self.unpack_header(vector)
        self.next_header(COUNTER)
        self.emit("mov", NEXT_HEADER, COUNTER)

    def next_header(self, pointer: str) -> None:
        size = 2 // self.parts * self.header_bytes
        for line in range(0, size, LINE):
            self.emit("prefetcht0", f"[{pointer}+{2048 // self.parts + line}]")
        self.emit("add", pointer, size)

    def unpack_f16(self, vector: int, offset: int, line: int) -> None:
        self.emit("vcvtph2ps", self.spare, self.header(vector, offset, 2))
        self.move(self.scale(vector, line), self.spare)

    def field(self, value: str, low: int, bits: int, size: str = "w", shift: str = "vpsrl") -> str:
        """Puts in `spare` some bits of each 16-bit number, or with the size "d" of each word."""
        top = {"w": 16, "d": 32}[size] - bits
        if low < top:
            self.emit(f"vpsll{size}", self.spare, value, top - low)
        self.emit(f"{shift}{size}", self.spare, self.spare if low < top else value, top)
        return self.spare

    def group_pair(self, vector: int, index: int) -> str:
        """As in quant/gguf_storage.h."""
        bits, has_minimums = self.format.group_bits, self.format.has_minimums
        line, low = divmod(index * bits, 16)
        at = 32 * (1 + has_minimums) + line * LINE
        self.move(self.spare, self.header(vector, at, 4))
        if low + bits > 16:
            self.move(self.input, self.header(vector, at + LINE, 4))
            self.emit("vpsrlw", self.spare, self.spare, low + bits - 16)
            self.emit("vpsllw", self.input, self.input, 32 - low - bits)
            self.emit("vpxor", self.spare, self.spare, self.input)
        return self.field(
            self.spare, min(low, 16 - bits), bits, "w", "vpsrl" if has_minimums else "vpsra"
        )

    def vnni(self, instruction: str, *registers: str) -> None:
        if self.parts == 1:
            return self.emit(instruction, *registers)
        # Assemblers from before 2021 lack the VEX forms.
        to, first, second = (int(name[3:]) for name in registers)
        opcode = {"vpdpbusd": 0x50, "vpdpwssd": 0x52}[instruction]
        prefix = 0xC4, 0xE2 ^ (to >> 3) << 7 ^ (second >> 3) << 5, 0x7D ^ first << 3
        self.emit(".byte", *prefix, opcode, 0xC0 | to % 8 << 3 | second % 8)

    def add_pair_products(self, total: str, first: str, second: str) -> None:
        is_held = "[" not in total
        if self.isa.vnni:
            held = total if is_held else self.spare
            self.move(held, total)
            self.vnni("vpdpwssd", held, first, second)
        else:
            held = total if is_held else self.spare
            self.emit("vpmaddwd", self.spare, first, second)
            self.emit("vpaddd", held, self.spare, total)
        self.move(total, held)

    def load_stored(self, quad: int) -> None:
        """`quad` counts on into the next block."""
        bits, panels = self.format.bits, 2 // self.parts
        block_at, quad = quad // 8 * panels * self.slice_bytes, quad % 8
        if (quad + 1) * bits // 8 > (line := quad * bits // 8):
            for panel in range(panels):
                self.fetch(line * panels + panel, block_at, WEIGHTS)
        for vector, weights in enumerate(self.weights):
            panel, part = divmod(vector, self.parts)
            period, level = divmod(quad * self.parts + part, 8)
            for index, (word, shift) in enumerate(pieces_of(bits, level)):
                plane, at = divmod((period * bits + word) * self.isa.width, self.slice_bytes)
                place = f"[{WEIGHTS}{PLANES[plane]}+{block_at + panel * self.slice_bytes + at}]"
                if bits == 8:
                    self.move(weights, place)
                    continue
                held = self.word_registers[panel]
                if self.loaded.get(held) != place:
                    self.move(held, place)
                    self.loaded[held] = place
                levels = weights if shift else held
                if shift:
                    self.emit("vpsrld", self.input if index else weights, held, shift)
                if index:
                    self.emit("vpxor", weights, weights, self.input)
            if bits < 8:
                self.emit("vpand", weights, levels, self.constant(self.MASK))
        self.loaded.pop(self.spare, None)
        self.decode()

    def decode(self) -> None:
        if self.format.table:
            table = self.constant(self.TABLE)
            if "[" in table:
                self.move(self.spare, table)
                table = self.spare
            for weights in self.weights:
                self.emit("vpshufb", weights, table, weights)

    def start_words(self, start: tuple[int, str] | None) -> None:
        for row, _, dot in self.each_dot():
            if start:
                self.broadcast(dot, row, *start)
            else:
                self.emit("vpxor", dot, dot, dot)

    def add_quads(
        self, quads: range, start: tuple[int, str] | None = None, begins: bool = True
    ) -> None:
        """Words add to what they hold. Halves may begin anew, from the input's word at `start`."""
        for quad in quads:
            (self.load_expanded if self.is_wide else self.load_stored)(quad)
            is_first = self.has_halves and begins and quad == quads[0]
            for row in self.rows:
                self.broadcast(self.input, row, 4 * quad)
                if is_first and start:
                    self.broadcast(self.spare, row, *start)
                for dot, weights in zip(self.dots[row], self.weights, strict=True):
                    if self.isa.vnni:
                        self.vnni("vpdpbusd", dot, weights, self.input)
                        continue
                    self.emit("vpmaddubsw", dot if is_first else self.spare, weights, self.input)
                    if not self.has_halves:
                        self.emit("vpmaddwd", self.spare, self.spare, self.constant(self.ONES))
                    if start or not is_first:
                        self.emit("vpaddw" if self.has_halves else "vpaddd", dot, dot, self.spare)

    def next_blocks(self, count: int) -> None:
        self.advance(count * BLOCK, 8 * count)
        if self.is_wide and self.parts == 2:  # the next tile's rows. It gains nothing on AVX-512
            for row in self.rows:
                self.emit("prefetcht0", f"[{INPUTS}+{(row + len(self.rows)) * self.row_bytes}]")
        if not self.is_wide:
            self.emit("add", WEIGHTS, count * 2 // self.parts * self.slice_bytes)

    def biased_to_floats(self, row: int, step_at: int) -> None:
        self.broadcast(self.input, row, step_at)
        self.broadcast(self.spare, row, step_at + 4)
        for dot in self.dots[row]:
            self.emit("vfmadd213ps", dot, self.input, self.spare)

    def add_floats(self, total: str, term: str, factor: str) -> str:
        """Returns the register that holds total + term * factor."""
        if "[" in total:
            self.emit("vfmadd213ps", term, factor, total)
            return term
        self.emit("vfmadd231ps", total, term, factor)
        return total


class BlockTile(IntegerTile):
    """Sums become floats after each block."""

    words = 2

    @property
    def span_scales(self) -> int:
        return 1 + self.format.has_minimums

    @property
    def header_bytes(self) -> int:
        return 16 if self.format.name == "MXFP4" else 32 * self.span_scales

    def write_body(self) -> None:
        sums = self.second_sums(SUMS)
        for row, vector, _ in self.each_dot():
            self.move(sums[row][vector], self.in_memory(SUMS, row, vector))
        self.add_blocks(sums)
        for row, vector, _ in self.each_dot():
            self.move(self.in_memory(SUMS, row, vector), sums[row][vector])

    def add_blocks(self, sums: list[list[str]]) -> None:
        """A narrow tile converts a block's scales as it needs them."""
        if not self.is_wide:
            self.emit("mov", COUNTER, NEXT_HEADER)
            self.emit("lea", SCALES, f"[{OWN_SCALES}]")
        with self.loop(SPANS):
            self.add_block(sums, is_unpacked=self.is_wide)
            if not self.is_wide:
                self.next_header(COUNTER)
            self.next_span(0)

    def add_block(self, sums: list[list[str]], is_unpacked: bool) -> None:
        start = BLOCK + 8, INPUTS
        if not self.has_halves:
            self.start_words(start)
        self.add_quads(range(8), start if self.format.has_zero else None)
        if is_unpacked:
            self.load_scales(0)
        else:
            self.convert_scales()
        for row in self.rows:
            self.finish_row(row, sums[row])
        self.next_blocks(1)
        if is_unpacked:
            self.emit("add", SCALES, self.span_scales * LINE)

    def convert_scales(self) -> None:
        for vector, scale in enumerate(self.weights):
            if self.format.name == "MXFP4":
                self.emit("vpmovzxbd", scale, self.header(vector, 0, 1))
                self.emit("vpsubd", self.spare, scale, self.stored_constant(self.ONE))
                self.emit("vpaddd", scale, scale, self.stored_constant(self.ONE))
                self.emit("vpslld", self.spare, self.spare, 23)
                self.emit("vpslld", scale, scale, 21)
                self.emit("vpmaxsd", scale, scale, self.spare)
            else:
                self.emit("vcvtph2ps", scale, self.header(vector, 0, 2))
            if self.format.has_minimums:
                self.emit("vcvtph2ps", self.spare, self.header(vector, 32, 2))
                if self.format.has_zero:
                    self.emit("vfmadd231ps", self.spare, scale, self.stored_constant(self.SIXTEEN))
                self.move(self.scale(vector, 1), self.spare)

    def finish_row(self, row: int, sums: list[str]) -> None:
        if self.has_halves:  # the instruction that adds them multiplies by the step for nothing
            self.broadcast(self.input, row, BLOCK)
            for dot in self.dots[row]:
                self.emit("vpmaddwd", dot, dot, self.input)
                self.emit("vcvtdq2ps", dot, dot)
        else:
            self.biased_to_floats(row, BLOCK)
        if self.format.has_minimums:
            self.broadcast(self.input, row, BLOCK + 12)
        for vector, dot in enumerate(self.dots[row]):
            held = self.add_floats(sums[vector], dot, self.weights[vector])
            if self.format.has_minimums:
                self.emit("vfmadd231ps", held, self.input, self.scale(vector, 1))
            self.move(sums[vector], held)


class ScaledBlockTile(BlockTile):
    """IQ4_XS, whose header is for eight blocks."""

    header_bytes, panel_scales = 32 + 2 * LINE, 8

    def add_blocks(self, sums: list[list[str]]) -> None:
        self.emit("shr", SPANS, 3)
        with self.loop(SPANS):
            self.start_span()
            with self.loop(COUNTER, 8):
                self.add_block(sums, is_unpacked=True)
                self.next_span(0)

    def unpack_header(self, vector: int) -> None:
        scale, both = self.weights[:2]
        self.emit("vcvtph2ps", scale, self.header(vector, 0, 2))
        for pair in range(4):
            self.move(both, self.group_pair(vector, pair))
            for half in range(2):
                self.emit("vcvtdq2ps", self.spare, self.field(both, 16 * half, 16, "d", "vpsra"))
                self.emit("vmulps", self.spare, self.spare, scale)
                self.move(self.scale(vector, 4 * half + pair), self.spare)


class RunTile(IntegerTile):
    """Each run's sum is multiplied by an integer scale, and added to a total for the span."""

    run: int

    @property
    def runs(self) -> int:
        return self.span // self.run

    @property
    def pairs(self) -> int:
        """Of the groups' minimums."""
        return self.format.has_minimums * self.span // self.format.group // 2

    def add_runs(self, totals: list[list[str]]) -> None:
        """It leaves INPUTS at the span's step, and SCALES past the runs' scales."""
        together, quads = max(BLOCK // self.run, 1), self.run // 4
        if self.format.has_zero:
            self.emit("lea", WORDS, f"[{INPUTS}+{self.span + 8}]")
        with self.loop(COUNTER, self.runs // together):
            for run in range(together):
                start = (4 * run, WORDS) if self.format.has_zero else None
                if not self.has_halves:
                    self.start_words(start)
                if self.is_wide and quads == 16:
                    self.add_long_run(start)
                else:
                    self.add_quads(range(run * quads, (run + 1) * quads), start)
                self.load_scales(run)
                for row, vector, dot in self.each_dot():
                    self.add_pair_products(totals[row][vector], dot, self.weights[vector])
            self.next_blocks(together * self.run // BLOCK)
            self.emit("add", INPUTS, together * self.run)
            self.emit("add", SCALES, together * LINE)
            if self.format.has_zero:
                self.emit("add", WORDS, 4 * together)

    def add_long_run(self, start: tuple[int, str] | None) -> None:
        """Unrolled, it would overflow the micro-op cache of a Skylake core that is shared."""
        self.add_quads(range(1), start)
        strides = {WEIGHTS: len(self.vectors) * self.isa.width, INPUTS: 4}
        with self.loop(SPARE_WORD, 3):
            self.add_quads(range(1, 6), begins=False)
            for pointer, stride in strides.items():
                self.emit("add", pointer, 5 * stride)
        for pointer, stride in strides.items():
            self.emit("sub", pointer, 15 * stride)

    def add_minimums(self, first_word: int, is_fresh: bool) -> None:
        for pair in range(self.pairs):
            self.load_scales(1 + pair)
            for row in self.rows:
                self.broadcast(self.input, row, 8 + 4 * (first_word + pair))
                for dot, weights in zip(self.dots[row], self.weights, strict=True):
                    if is_fresh and pair == 0:
                        self.emit("vpmaddwd", dot, weights, self.input)
                    else:
                        self.add_pair_products(dot, weights, self.input)


class KQuantTile(RunTile):
    span = 256

    @property
    def run(self) -> int:
        return self.format.group * (1 + self.has_halves)

    @property
    def words(self) -> int:
        return self.pairs or self.runs

    @property
    def span_scales(self) -> int:
        return self.runs + 1 + self.pairs + self.format.has_minimums

    @property
    def header_bytes(self) -> int:
        pairs = self.span // self.format.group // 2
        return (1 + self.format.has_minimums) * (32 + 4 * pairs * self.format.group_bits)

    def write_body(self) -> None:
        totals = self.second_sums(TOTALS)
        with self.loop(SPANS):
            self.start_span()
            self.add_span(totals)
            self.next_span(self.span)

    def unpack_header(self, vector: int) -> None:
        pairs = self.span // self.format.group // 2
        for pair in range(pairs):
            both = self.group_pair(vector, pair)
            if not self.has_halves:
                self.emit("vpsrld", self.input, both, 16)
                self.move(self.scale(vector, pairs + pair), self.input)
                self.field(both, 0, 16, "d")
            self.move(self.scale(vector, pair), both)
            if self.pairs:
                minimums = self.group_pair(vector, pairs + pair)
                self.move(self.scale(vector, self.runs + 1 + pair), minimums)
        self.unpack_f16(vector, 0, self.runs)
        if self.pairs:
            self.unpack_f16(vector, 32, self.span_scales - 1)

    def add_span(self, totals: list[list[str]]) -> None:
        self.emit("vpxor", self.spare, self.spare, self.spare)
        for row, vector, _ in self.each_dot():
            self.move(totals[row][vector], self.spare)
        self.add_runs(totals)
        self.add_minimums(0, is_fresh=True)
        self.load_scales(0)
        for row in self.rows:
            self.broadcast(self.input, row, 0)
            for vector, dot in enumerate(self.dots[row]):
                self.emit("vcvtdq2ps", self.spare, totals[row][vector])
                self.emit("vmulps", self.spare, self.spare, self.weights[vector])
                if self.pairs:
                    self.emit("vcvtdq2ps", dot, dot)
                    self.emit("vfmadd231ps", self.spare, dot, self.scale(vector, 1 + self.pairs))
                place = self.in_memory(SUMS, row, vector)
                self.move(place, self.add_floats(place, self.spare, self.input))


class RotatedTile(RunTile):
    """With VNNI, levels become bytes before the products, and a dot lasts for the span."""

    span = 128

    @property
    def run(self) -> int:
        return BLOCK * (1 + self.format.has_minimums)

    @property
    def words(self) -> int:
        return 4 if self.has_halves else 1

    @property
    def span_scales(self) -> int:
        return 1 + (self.runs + self.pairs if self.has_halves else 4 * self.pairs)

    def write_body(self) -> None:
        totals = self.second_sums(TOTALS) if self.has_halves else []
        with self.loop(SPANS):
            self.start_span()
            if totals:
                self.move(self.spare, self.stored_constant(self.BIAS))
                for row, vector, _ in self.each_dot():
                    self.move(totals[row][vector], self.spare)
                self.add_runs(totals)
                for row, vector, dot in self.each_dot():
                    self.move(dot, totals[row][vector])
                self.add_minimums(2, is_fresh=False)
            else:
                self.add_bytes()
            self.load_scales(0)
            for row in self.rows:
                self.biased_to_floats(row, 0)
                for vector, dot in enumerate(self.dots[row]):
                    place = self.in_memory(SUMS, row, vector)
                    self.move(place, self.add_floats(place, dot, self.weights[vector]))
            self.next_span(self.span)
            self.emit("add", SCALES, (1 + self.pairs * self.has_halves) * LINE)

    @property
    def header_bytes(self) -> int:
        return 128 if self.pairs else 32

    def unpack_header(self, vector: int) -> None:
        self.unpack_f16(vector, 0, self.runs if self.has_halves else 4 * self.pairs)
        if not self.pairs:
            for run in range(self.runs * self.has_halves):
                self.move(self.spare, self.stored_constant(self.ONES))
                self.move(self.scale(vector, run), self.spare)
            return
        multipliers, offsets = self.weights[:2]
        self.emit("vpmovzxwd", multipliers, self.header(vector, 32, 2))
        self.spread(multipliers, 8 if self.has_halves else 16)
        self.move(offsets, self.header(vector, 64, 4))
        for block in range(2 if self.has_halves else 4):
            line = block if self.has_halves else 2 * block
            self.move(self.scale(vector, line), self.field(multipliers, 4 * block, 4))
            if self.has_halves:
                self.emit("vpsllw", self.input, self.spare, 5)  # times the level kZero
                self.field(offsets, 8 * block, 8)
                if self.format.has_zero:
                    self.emit("vpaddw", self.spare, self.spare, self.input)
                self.emit("vpsubw", self.spare, self.spare, self.stored_constant(self.MIDDLES))
            else:
                self.spread(self.field(offsets, 8 * block, 8, "d"), 8)
                self.spread(self.spare, 16)
            self.move(self.scale(vector, line + (3 if self.has_halves else 1)), self.spare)

    def spread(self, words: str, shift: int) -> None:
        self.emit("vpslld", self.input, words, shift)
        self.emit("vpor", words, words, self.input)

    def add_bytes(self) -> None:
        self.start_words((self.span + 8, INPUTS))
        with self.loop(COUNTER, self.span // BLOCK):
            self.add_quads(range(8))
            self.next_blocks(1)
            self.emit("add", INPUTS, BLOCK)
            if self.pairs:
                self.emit("add", SCALES, 2 * LINE)

    def decode(self) -> None:
        for vector, weights in enumerate(self.weights if self.pairs and self.isa.vnni else ()):
            self.emit("vpmullw", weights, weights, self.scale(vector, 0))
            self.emit("vpaddw", weights, weights, self.scale(vector, 1))


FAMILIES = {
    "floats": FloatTile,
    "blocks": BlockTile,
    "scaled_blocks": ScaledBlockTile,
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


def header(sets: list[InstructionSet]) -> Iterator[str]:
    names: dict[str, str] = {}  # by body, since many formats have the same wide tiles
    tables = []
    for isa in sets:
        halves = str(not isa.vnni).lower()
        tables.append(f"struct {isa.name} {{\n    static constexpr bool kHalves = {halves};")
        tables.append("    static constexpr WrittenTiles kFormats[] = {")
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
    yield f"// Written by x86_tiles.py.\n#define VECTORS {vectors}"
    yield from (f"void {name}(Tile& tile) {{ {body} }}" for body, name in names.items())
    yield from tables


if __name__ == "__main__":
    Path(sys.argv[2]).write_text("\n".join(header(SETS[sys.argv[1]])) + "\n")
