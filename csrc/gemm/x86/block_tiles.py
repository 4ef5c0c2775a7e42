"""The tiles of quant/blocks.h."""

from integer_tile import IntegerTile
from tile import COUNTER, INPUTS, NEXT_HEADER, OWN_SCALES, SCALES, SPANS, SUMS
from variants import BLOCK, LINE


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
        self.next_block()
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


class SplitBlockTile(BlockTile):
    """NVFP4, which has a scale for each half of a block."""

    span_scales, header_bytes = 2, LINE

    def add_block(self, sums: list[list[str]], is_unpacked: bool) -> None:
        for group in range(2):
            start = BLOCK + 8 + 4 * group, INPUTS
            if not self.has_halves:
                self.start_words(start)
            self.add_quads(range(4 * group, 4 * group + 4), start)
            if is_unpacked:
                self.load_scales(group)
            else:
                for vector, scale in enumerate(self.weights):
                    self.emit("vcvtph2ps", scale, self.header(vector, 32 * group, 2))
            for row in self.rows:
                self.finish_row(row, sums[row])
        self.next_block()
        if is_unpacked:
            self.emit("add", SCALES, self.span_scales * LINE)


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
