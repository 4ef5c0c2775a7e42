"""The tiles of quant/spans.h and quant/rotated.h."""

from integer_tile import IntegerTile
from tile import COUNTER, INPUTS, SCALES, SPANS, SUMS, TOTALS, WORDS
from variants import BLOCK, LINE


class RunTile(IntegerTile):
    """Each run's sum is multiplied by an integer scale, and added to a total for the span."""

    run: int

    @property
    def runs(self) -> int:
        return self.span // self.run

    @property
    def pairs(self) -> int:
        """Counts the pairs of the groups' minimums."""
        return self.format.has_minimums * self.span // self.format.group // 2

    def add_runs(self, totals: list[list[str]]) -> None:
        """Leaves INPUTS at the span's step, and SCALES past the runs' scales."""
        together, quads = max(BLOCK // self.run, 1), self.run // 4
        if self.format.has_zero:
            self.emit("lea", WORDS, f"[{INPUTS}+{self.span + 8}]")
        with self.loop(COUNTER, self.runs // together):
            for run in range(together):
                start = (4 * run, WORDS) if self.format.has_zero else None
                if not self.has_halves:
                    self.start_words(start)
                if quads == 16:
                    self.add_long_run(start)
                else:
                    self.add_quads(range(run * quads, (run + 1) * quads), start)
                self.load_scales(run)
                for row, vector, dot in self.each_dot():
                    self.add_pair_products(totals[row][vector], dot, self.weights[vector])
            if quads < 16:
                self.next_block()
                self.emit("add", INPUTS, BLOCK)
            self.emit("add", SCALES, together * LINE)
            if self.format.has_zero:
                self.emit("add", WORDS, 4 * together)

    def add_long_run(self, start: tuple[int, str] | None) -> None:
        """A run's two blocks share their code, but for the first quad. Unrolled, they would
        overflow the micro-op cache of a Skylake core that is shared, which costs 3 to 5%."""
        self.add_quads(range(1), start)
        self.lines += ["jmp 6f", "5:"]
        self.loaded.clear()
        self.add_quads(range(1), begins=False)
        self.lines.append("6:")
        self.add_quads(range(1, 8), begins=False)
        self.next_block()
        self.emit("add", INPUTS, BLOCK)
        self.lines += [f"btc {COUNTER}, 32", "jnc 5b"]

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
            self.next_block()
            self.emit("add", INPUTS, BLOCK)
            if self.pairs:
                self.emit("add", SCALES, 2 * LINE)

    def decode(self) -> None:
        for vector, weights in enumerate(self.weights if self.pairs and self.isa.vnni else ()):
            self.emit("vpmullw", weights, weights, self.scale(vector, 0))
            self.emit("vpaddw", weights, weights, self.scale(vector, 1))
