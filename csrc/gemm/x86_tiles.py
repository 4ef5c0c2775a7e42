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

# The general registers. The first nine are Tile's members, in order.
MEMBERS = STORED, PLANE, AHEAD, STEP, SCALES, INPUTS, SUMS, SPANS, EXPANDED = (
    *("rax", "r8", "rbx", "r10", "r11", "rdx", "r12", "r13", "rax"),
)
TILE, CONSTANTS, COUNTER, WORDS, THREE_PLANES, FIVE_PLANES = "rdi", "rsi", "rcx", "r14", "r9", "r15"
TOTALS_AT = 2 * LINE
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
    Format("IQ4_XS", "blocks", 4, has_zero=True, table="kNonLinearLevels", has_byte_levels=True),
    Format("MXFP4", "blocks", 4, has_zero=True, table="kFp4Levels"),
    Format("Q2_K", "k_quants", 2, has_minimums=True, group=16),
    Format("Q3_K", "k_quants", 3, has_zero=True, group=16),
    Format("Q4_K", "k_quants", 4, has_minimums=True),
    Format("Q5_K", "k_quants", 5, has_minimums=True),
    Format("Q6_K", "k_quants", 6, has_zero=True, group=16),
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
        members = [*enumerate(MEMBERS[:-1]), *[(8, EXPANDED)] * self.is_wide]
        loads = {name: f"mov {name}, [{TILE}+{8 * at}]" for at, name in members if name in body}
        multiples = {THREE_PLANES: 2, FIVE_PLANES: 4}
        planes = [f"lea {to}, [{PLANE}+{PLANE}*{by}]" for to, by in multiples.items() if to in body]
        return [*loads.values(), *planes, *self._prologue, *self.lines, "vzeroupper"]

    def take(self, count: int) -> list[str]:
        return [self._free.pop(0) for _ in range(count)]

    def emit(self, instruction: str, *operands: object) -> None:
        if instruction in ("vpand", "vpxor") and self.parts == 1:
            instruction += "d"
        self.lines.append(f"{instruction} {', '.join(map(str, operands))}")

    @contextmanager
    def loop(self, counter: str, count: int | None = None) -> Iterator[None]:
        label = 1 if counter == SPANS else 2
        if count:
            self.emit("mov", counter, count)
        self.lines += [".p2align 4", f"{label + 1}:"]  # 1b would be a binary number
        yield
        self.lines += [f"dec {counter}", f"jnz {label + 1}b"]

    def constant(self, index: int) -> str:
        """One of TileConstants. It stays in memory where registers are scarce."""
        place = f"[{CONSTANTS}+{index * LINE}]"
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
            self.emit("vmovups", weights, self.in_memory(EXPANDED, index, vector))

    def advance(self, inputs: int, expanded_rows: int) -> None:
        """Moves on in the weights, and fetches a wide tile's part of the next stripe."""
        if self.is_wide:
            for plane in PLANES[: self.planes]:
                self.emit("prefetcht1", f"[{AHEAD}{plane}]")
            self.emit("add", EXPANDED, expanded_rows * len(self.vectors) * self.isa.width)
        self.emit("lea", AHEAD, f"[{AHEAD}+{STEP}*{inputs // 8}]")


class FloatTile(Tile):
    """A turn of its loop is one slice. A whole block was 5 to 10% slower on Zen 5."""

    span_bytes, span_scales, stripe = 4 * BLOCK, 0, 128

    def write_body(self) -> None:
        for row, vector, dot in self.each_dot():
            self.emit("vmovups", dot, self.in_memory(SUMS, row, vector))
        block_bytes = 2 // self.parts * self.slice_bytes
        # Tall tiles have no slots to spare for a second prefetch.
        near = WORDS if self.isa.through_l2 and len(self.rows) <= 8 and not self.is_wide else None
        if near:
            self.emit("mov", near, STORED)
        with self.loop(SPANS):
            with self.loop(COUNTER, 4):
                for index in range(8):
                    lines = block_bytes // LINE
                    for line in range(index * lines // 8, (index + 1) * lines // 8 * (not self.is_wide)):
                        self.fetch(line, 0, near)
                    (self.load_expanded if self.is_wide else self.load_stored)(index)
                    for row in self.rows:
                        self.broadcast(self.input, row, 4 * index)
                        for dot, weights in zip(self.dots[row], self.weights, strict=True):
                            self.emit("vfmadd231ps", dot, weights, self.input)
                self.advance(8, 8)
                self.emit("add", INPUTS, 32)
                if not self.is_wide:
                    self.emit("add", STORED, PLANE)
                if near:
                    self.emit("add", near, block_bytes // 4)
            if not self.is_wide:
                self.emit("sub", STORED, THREE_PLANES)
                self.emit("sub", STORED, PLANE)
                self.emit("add", STORED, block_bytes)
        for row, vector, dot in self.each_dot():
            self.emit("vmovups", self.in_memory(SUMS, row, vector), dot)

    def load_stored(self, index: int) -> None:
        if self.format.name == "bf16":
            self.emit("vmovups", self.spare, f"[{STORED}+{index * self.isa.width}]")
            self.emit("vpslld", self.weights[0], self.spare, 16)
            self.emit("vpand", self.weights[1], self.spare, self.constant(0))
            return
        line = self.slice_bytes // 8
        for vector, weights in enumerate(self.weights):
            offset = index * line + vector * (self.slice_bytes if self.parts == 1 else line // 2)
            instruction = "vmovups" if self.format.bits == 32 else "vcvtph2ps"
            self.emit(instruction, weights, f"[{STORED}+{offset}]")


class IntegerTile(Tile):
    """Without VNNI a dot is two sums of 16 bits, which take two instructions for 32 products."""

    words: int
    """Of an InputSpan."""
    MASK, ONES, TABLE, BIAS = range(4)

    @property
    def span_bytes(self) -> int:
        return self.span + 8 + 4 * self.words

    @property
    def has_halves(self) -> bool:
        return not self.isa.vnni and not self.format.has_byte_levels

    def second_sums(self, base: str) -> list[list[str]]:
        """In registers if they fit, with one to spare for a constant."""
        if len(self._free) > len(self.rows) * len(self.vectors):
            return [self.take(len(self.vectors)) for _ in self.rows]
        return [[self.in_memory(base, row, at) for at in self.vectors] for row in self.rows]

    def move(self, to: str, value: str) -> None:
        if to != value:
            self.emit("vmovups", to, value)

    def scale(self, vector: int, line: int) -> str:
        panel, part = divmod(vector, self.parts)
        line += panel * self.stripe // self.span * self.span_scales
        return f"[{SCALES}{line * LINE + part * self.isa.width:+}]"

    def load_scales(self, line: int) -> None:
        for vector, weights in enumerate(self.weights):
            self.move(weights, self.scale(vector, line))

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
        bits, panels, loaded = self.format.bits, 2 // self.parts, None
        block_at, quad = quad // 8 * panels * self.slice_bytes, quad % 8
        if (quad + 1) * bits // 8 > (line := quad * bits // 8):
            for panel in range(panels):
                self.fetch(line * panels + panel, block_at, STORED)
        for vector, weights in enumerate(self.weights):
            panel, part = divmod(vector, self.parts)
            period, level = divmod(quad * self.parts + part, 8)
            for index, (word, shift) in enumerate(pieces_of(bits, level)):
                plane, at = divmod((period * bits + word) * self.isa.width, self.slice_bytes)
                place = f"[{STORED}{PLANES[plane]}+{block_at + panel * self.slice_bytes + at}]"
                if bits == 8:
                    self.move(weights, place)
                    continue
                if place != loaded:
                    self.move(self.spare, loaded := place)
                levels = weights if shift else self.spare
                if shift:
                    self.emit("vpsrld", self.input if index else weights, self.spare, shift)
                if index:
                    self.emit("vpxor", weights, weights, self.input)
            if bits < 8:
                self.emit("vpand", weights, levels, self.constant(self.MASK))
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

    def add_quads(self, quads: range, start: tuple[int, str] | None = None) -> None:
        """Words add to what they hold. Halves begin anew, from the input's word at `start`."""
        for quad in quads:
            (self.load_expanded if self.is_wide else self.load_stored)(quad)
            is_first = self.has_halves and quad == quads[0]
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
        if not self.is_wide:
            self.emit("add", STORED, count * 2 // self.parts * self.slice_bytes)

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

    def write_body(self) -> None:
        sums, start = self.second_sums(SUMS), (BLOCK + 8, INPUTS)
        for row, vector, _ in self.each_dot():
            self.move(sums[row][vector], self.in_memory(SUMS, row, vector))
        with self.loop(SPANS):
            if not self.has_halves:
                self.start_words(start)
            self.add_quads(range(8), start if self.format.has_zero else None)
            self.load_scales(0)
            for row in self.rows:
                self.finish_row(row, sums[row])
            self.next_blocks(1)
            self.emit("add", INPUTS, self.span_bytes)
            self.emit("add", SCALES, self.span_scales * LINE)
        for row, vector, _ in self.each_dot():
            self.move(self.in_memory(SUMS, row, vector), sums[row][vector])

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
                self.add_quads(range(run * quads, (run + 1) * quads), start)
                self.load_scales(run)
                for row, vector, dot in self.each_dot():
                    self.add_pair_products(totals[row][vector], dot, self.weights[vector])
            self.next_blocks(together * self.run // BLOCK)
            self.emit("add", INPUTS, together * self.run)
            self.emit("add", SCALES, together * LINE)
            if self.format.has_zero:
                self.emit("add", WORDS, 4 * together)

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
    """A stripe is one span."""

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

    def write_body(self) -> None:
        totals = self.second_sums(f"{TILE}+{TOTALS_AT}")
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
        totals = self.second_sums(f"{TILE}+{TOTALS_AT}") if self.has_halves else []
        with self.loop(SPANS):
            if totals:
                self.move(self.spare, f"[{CONSTANTS}+{self.BIAS * LINE}]")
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
            self.emit("add", INPUTS, self.span_bytes - self.span)
            self.emit("add", SCALES, (1 + self.pairs * self.has_halves) * LINE)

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
            sizes = f"{tile.row_bytes}, {tile.span_bytes}, {tile.span_scales}"
            tables.append(f'        {{"{format.name}", {sizes}, {{{", ".join(kinds)}}}}},')
        tables.append("    };\n};")
    vectors = ", ".join(f'"xmm{index}"' for index in range(sets[0].width // 2))
    yield f"// Written by x86_tiles.py.\n#define VECTORS {vectors}"
    yield from (f"void {name}(Tile& tile) {{ {body} }}" for body, name in names.items())
    yield from tables


if __name__ == "__main__":
    Path(sys.argv[2]).write_text("\n".join(header(SETS[sys.argv[1]])) + "\n")
