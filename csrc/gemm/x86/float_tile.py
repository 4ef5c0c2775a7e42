"""The tiles of f32, f16 and bf16."""

from tile import COUNTER, INPUTS, PLANE, SPANS, SUMS, THREE_PLANES, WEIGHTS, WORDS, Tile
from variants import BLOCK, LINE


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
                self.advance(8)
                if len(self.rows) >= 5:
                    self.fetch_next_rows()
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
                    self.fetch(line, near)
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
