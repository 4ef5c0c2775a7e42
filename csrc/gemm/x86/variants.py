"""The instruction sets and the weight formats that have tiles."""

from dataclasses import dataclass

BLOCK, LINE = 32, 64  # inputs, and bytes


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

    @property
    def needs_words(self) -> bool:
        """Whether a block's sum is too large for 16 bits."""
        return self.name in ("Q8_0", "IQ4_NL", "IQ4_XS")


FORMATS = [
    Format("f32", "floats", 32),
    Format("f16", "floats", 16),
    Format("bf16", "floats", 16),
    Format("w8a8", "rotated", 8, has_zero=True),
    Format("w6a8", "rotated", 6, has_zero=True, has_minimums=True),
    Format("w5a8", "rotated", 5, has_zero=True, has_minimums=True),
    Format("w4a8", "rotated", 4, has_minimums=True),
    Format("Q8_0", "blocks", 8, has_zero=True),
    Format("Q4_0", "blocks", 4, has_zero=True),
    Format("Q4_1", "blocks", 4, has_minimums=True),
    Format("Q5_0", "blocks", 5, has_zero=True),
    Format("Q5_1", "blocks", 5, has_zero=True, has_minimums=True),
    Format("IQ4_NL", "blocks", 4, has_zero=True, table="kNonLinearLevels"),
    Format("IQ4_XS", "scaled_blocks", 4, has_zero=True, table="kNonLinearLevels", group_bits=6),
    Format("MXFP4", "blocks", 4, has_zero=True, table="kFp4Levels"),
    Format("Q2_K", "k_quants", 2, has_minimums=True, group=16, group_bits=4),
    Format("Q3_K", "k_quants", 3, has_zero=True, group=16, group_bits=6),
    Format("Q4_K", "k_quants", 4, has_minimums=True, group_bits=6),
    Format("Q5_K", "k_quants", 5, has_minimums=True, group_bits=6),
    Format("Q6_K", "k_quants", 6, has_zero=True, group=16, group_bits=8),
    Format("iq3_s_codes", "k_quants", 4, has_zero=True, group_bits=8, table="kIq3SLevels"),
    Format("iq3_xxs_codes", "k_quants", 4, has_zero=True, group_bits=8, table="kIq3XxsLevels"),
    Format("iq2_codes", "k_quants", 3, has_zero=True, group=16, group_bits=8, table="kIq2Levels"),
    Format("iq1_codes", "k_quants", 3, has_zero=True, group=16, group_bits=8, table="kIq1Levels"),
    Format("nvfp4_codes", "split_blocks", 4, has_zero=True, table="kFp4Levels"),
]
