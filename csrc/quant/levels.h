// Unsigned levels of 2 to 8 bits, as the integer formats store them.
//
// A quad is four neighbouring inputs, and a vector of levels has a quad for each of its outputs. A
// block's vectors are packed in the order of their use, eight into kBits stored words. Each byte of a
// word holds as many whole levels as fit, which a shift and a mask give back. Its spare top bits hold
// pieces of the other levels. Such a level is the XOR of a few shifted words under one mask: its
// pieces are chosen to cancel whatever else the shifts bring in.

constexpr int kQuads = kBlock / 4;

constexpr uint32_t in_each_byte(uint32_t bits) { return bits * 0x01010101u; }

template <int kBits> struct PackedLevels {
    // A panel's block is kBits cache lines.
    static constexpr int kPlaneCount = kBits == 8 ? kPlanes : kBits, kSliceLines = kBits / kPlaneCount;
    static constexpr size_t kSliceBytes = 64 * kSliceLines;
    static constexpr int kWhole = 8 / kBits, kSpare = 8 % kBits, kHighest = (1 << kBits) - 1;

    // Those bits of a level that a word holds, and how far up it holds them.
    struct Piece {
        int bits, shift;
    };

    static constexpr Piece piece_of(int level, int word) {
        if (level < kWhole * kBits) return {level / kWhole == word ? kHighest : 0, level % kWhole * kBits};
        int first = (level - kWhole * kBits) * kBits - word * kSpare, bits = 0;  // among the word's spare bits, from the top
        for (int bit = 0; bit < kBits; bit++) bits = 2 * bits + (first + bit >= 0 && first + bit < kSpare);
        return {bits, 8 - kBits - first};
    }

    static constexpr int plane_of(int word) { return word * sizeof(Bits) / kSliceBytes; }
    static constexpr size_t offset_of(int word) { return word * sizeof(Bits) % kSliceBytes; }

    // The block's `Index`th vector. `word_at` reads a stored word.
    template <int Index, class Words> static INLINE Bits load_vector(const Words& word_at) {
        Bits levels{};
        for_counts(kUpTo<kBits>, [&](auto word) INLINE_LAMBDA {
            constexpr Piece kPiece = piece_of(Index % 8, word.value);
            if constexpr (kPiece.bits != 0) levels ^= word_at(Index / 8 * kBits + word.value) >> kPiece.shift;
        });
        return kBits == 8 ? levels : levels & in_each_byte(kHighest);
    }

    template <int Quad> static INLINE Quads load_quads(const uint8_t* slice, size_t plane_bytes) {
        Quads quads;
        auto word_at = [&](int word) INLINE_LAMBDA { return read<Bits>(slice + plane_of(word) * plane_bytes + offset_of(word)); };
        for_counts(kUpTo<kParts>,
                   [&](auto part) INLINE_LAMBDA { quads.parts[part.value] = load_vector<Quad * kParts + part.value>(word_at); });
        return quads;
    }

    // Some blocks of one panel. `stride` is between the quads in `out`.
    static NOINLINE void load_blocks(const uint8_t* __restrict slice, size_t plane_bytes, int blocks, Quads* __restrict out,
                                     int stride) {
        for (; blocks > 0; blocks--, slice += kTilePanels * kSliceBytes)
            for_counts(kUpTo<kQuads>, [&](auto quad) INLINE_LAMBDA {
                Quads levels = load_quads<quad.value>(slice, plane_bytes);
                FOR_PARTS out->parts[part] = levels.parts[part];
                out += stride;
            });
    }

    static NOINLINE void store_block(uint8_t* slice, size_t plane_bytes, const Quads* quads) {
        UNROLL_BY(1) for (int first = 0; first < kParts * kBits; first += kBits, quads += 8 / kParts) {
            Bits words[kBits] = {};
            for_counts(kUpTo<8>, [&](auto level) INLINE_LAMBDA {
                constexpr int kLevel = level.value;
                Bits wrong = quads[kLevel / kParts].parts[kLevel % kParts];
                if constexpr (kLevel >= kWhole * kBits)
                    wrong ^= load_vector<kLevel>([&](int word) INLINE_LAMBDA { return words[word]; });
                for_counts(kUpTo<kBits>, [&](auto word) INLINE_LAMBDA {
                    constexpr Piece kPiece = piece_of(kLevel, word.value);
                    if constexpr (kPiece.bits != 0) words[word.value] |= (wrong & in_each_byte(kPiece.bits)) << kPiece.shift;
                });
            });
            UNROLL for (int word = 0; word < kBits; word++)
                write(slice + plane_of(first + word) * plane_bytes + offset_of(first + word), words[word]);
        }
    }
};

// F::decode gives what tiles multiply, from a quad's levels, the scales of its span, and its block there.
template <class F>
void expand_levels(const uint8_t* slices, size_t plane_bytes, int blocks, const Quads* scales, Quads* out, int span_scales) {
    constexpr int kBlocks = F::kSpan / kBlock;
    UNROLL_BY(1) for (int p = 0; p < kTilePanels; p++, scales += kLongestSpan / F::kSpan * span_scales) {
        const uint8_t* slice = slices + p * F::kSliceBytes;
        if constexpr (!F::kDecodes) F::load_blocks(slice, plane_bytes, blocks, out + p, kWidePanels);
        // Decoding in a second pass would be less code, but it costs int4's prefill 6% on Zen 5.
        UNROLL_BY(1) for (int b = 0; F::kDecodes && b < blocks; b++, slice += kTilePanels * F::kSliceBytes) {
            Quads decoded[kQuads];
            for_counts(kUpTo<kQuads>, [&](auto quad) INLINE_LAMBDA {
                Quads levels = F::template load_quads<quad.value>(slice, plane_bytes);
                decoded[quad.value] = F::decode(levels, scales + b / kBlocks * span_scales, b % kBlocks);
            });
            UNROLL for (int quad = 0; quad < kQuads; quad++) FOR_PARTS out[(b * kQuads + quad) * kWidePanels + p].parts[part] =
                decoded[quad].parts[part];
        }
    }
}

// Sets input k of `quads`, which start as zeros, from whole numbers.
INLINE void put_level(Quads* quads, int k, Lanes levels) {
    FOR_PARTS quads[k / 4].parts[part] |= Bits(__builtin_convertvector(levels.parts[part], Ints)) << k % 4 * 8;
}

// Input k of one output, from blocks of quads.
INLINE int level_at(const void* quads, int k, int lane) {
    return static_cast<const uint8_t*>(quads)[(k / 4 * kPanel + lane) * 4 + k % 4];
}
