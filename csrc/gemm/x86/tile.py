"""What every tile has: its registers, its loops, and its prefetching."""

from collections.abc import Iterator
from contextlib import contextmanager

from variants import BLOCK, FROM_L2, INTO_L2, LINE, Format, InstructionSet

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


class Tile:
    """Writes one tile. Each row has a vector of dots for each vector of weights."""

    span = BLOCK
    """The inputs of one span of activations."""
    span_bytes: int
    header_bytes: int
    """The bytes of a panel's header, which each span of weights has."""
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
        label = f"{len(self.lines)}2"  # a jump to 10b would be read as a binary number
        self.lines += [".p2align 4", f"{label}:"]
        yield
        self.lines += [f"dec {counter}", f"jnz {label}b"]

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

    def broadcast(self, to: str, row: int, offset: int, base: str = INPUTS) -> None:
        self.emit("vpbroadcastd", to, f"dword ptr [{base}+{row * self.row_bytes + offset}]")

    def fetch(self, line: int, near: str | None) -> None:
        """Fetches the `line`th line that lies ahead, taking the planes in turn. `near` follows the
        weights in the first plane, if they are to come through L2."""
        plane, offset = PLANES[line % self.planes], line // self.planes * LINE
        if near and self.isa.through_l2:
            self.emit("prefetcht1", f"[{AHEAD}{plane}+{offset + INTO_L2}]")
            self.emit("prefetcht0", f"[{near}{plane}+{offset + FROM_L2}]")
        else:
            self.emit("prefetcht0", f"[{AHEAD}{plane}+{offset + self.isa.distance}]")

    def fetch_next_rows(self) -> None:
        """Fetches the next tile's inputs, on AVX2. AVX-512 gains nothing by it."""
        for row in self.rows if self.parts == 2 else ():
            self.emit("prefetcht0", f"[{INPUTS}+{(row + len(self.rows)) * self.row_bytes}]")

    def load_expanded(self, index: int) -> None:
        for vector, weights in enumerate(self.weights):
            self.emit("vmovups", weights, self.in_memory(WEIGHTS, index, vector))

    def advance(self, inputs: int) -> None:
        """After eight loads of weights. A wide tile fetches its part of the next stripe here."""
        if self.is_wide:
            for plane in PLANES[: self.planes]:
                self.emit("prefetcht1", f"[{AHEAD}{plane}]")
            self.emit("add", WEIGHTS, 8 * len(self.vectors) * self.isa.width)
        self.emit("lea", AHEAD, f"[{AHEAD}+{STEP}*{inputs // 8}]")
