"""What the integer formats share: unpacking levels and headers, and the products of bytes."""

from tile import COUNTER, NEXT_HEADER, OWN_SCALES, PLANES, SCALES, WEIGHTS, Tile
from variants import BLOCK, LINE, Format, InstructionSet


def pieces_of(bits: int, level: int) -> list[tuple[int, int]]:
    """The words that hold one of eight levels, and their shifts. See quant/levels.h."""
    whole, spare = divmod(8, bits)
    if level < whole * bits:
        return [(level // whole, level % whole * bits)]
    firsts = ((word, (level - whole * bits) * bits - word * spare) for word in range(bits))
    return [(word, 8 - bits - first) for word, first in firsts if -bits < first < spare]


class IntegerTile(Tile):
    """Without VNNI a dot is two sums of 16 bits, which take two instructions for 32 products."""

    words: int
    """How many an InputSpan has."""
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
        return not self.isa.vnni and not self.format.needs_words

    @property
    def panel_scales(self) -> int:
        return self.span_scales * (self.stripe // self.span if self.is_wide else 1)

    def second_sums(self, base: str) -> list[list[str]]:
        """In registers, as far as those go after the constants and the stored words."""
        reserved = (self.format.bits < 8 and not self.is_wide) + bool(self.format.table)
        reserved += self.format.needs_words and not self.isa.vnni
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
        bits, panels = self.format.bits, 2 // self.parts
        if (quad + 1) * bits // 8 > (line := quad * bits // 8):
            for panel in range(panels):
                self.fetch(line * panels + panel, WEIGHTS)
        for vector, weights in enumerate(self.weights):
            panel, part = divmod(vector, self.parts)
            period, level = divmod(quad * self.parts + part, 8)
            for index, (word, shift) in enumerate(pieces_of(bits, level)):
                plane, at = divmod((period * bits + word) * self.isa.width, self.slice_bytes)
                place = f"[{WEIGHTS}{PLANES[plane]}+{panel * self.slice_bytes + at}]"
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
                if self.isa.vnni:
                    for dot, weights in zip(self.dots[row], self.weights, strict=True):
                        self.vnni("vpdpbusd", dot, weights, self.input)
                elif is_first:
                    self.begin_halves(row, start)
                else:
                    self.add_products(row)

    def begin_halves(self, row: int, start: tuple[int, str] | None) -> None:
        for dot, weights in zip(self.dots[row], self.weights, strict=True):
            self.emit("vpmaddubsw", dot, weights, self.input)
        if start:
            self.broadcast(self.spare, row, *start)
            for dot in self.dots[row]:
                self.emit("vpaddw", dot, dot, self.spare)

    def add_products(self, row: int) -> None:
        """The last two multiplies come together. Zen 3 then sends fewer adds to its two pipes that
        multiply, which gains up to 8%."""
        *others, before_last, last = self.vectors
        groups = [{at: self.spare} for at in others] + [{before_last: self.spare, last: self.input}]
        for products in groups:
            for at, product in products.items():
                self.emit("vpmaddubsw", product, self.weights[at], self.input)
            for product in products.values() if not self.has_halves else ():
                self.emit("vpmaddwd", product, product, self.constant(self.ONES))
            for at, product in products.items():
                dot = self.dots[row][at]
                self.emit("vpaddw" if self.has_halves else "vpaddd", dot, dot, product)

    def next_block(self) -> None:
        self.advance(BLOCK)
        if self.is_wide:
            self.fetch_next_rows()
        else:
            self.emit("add", WEIGHTS, 2 // self.parts * self.slice_bytes)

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
