// Unsigned levels of 2 to 8 bits, as the block formats and the rotated ones store them.
//
// A panel's block is kBits cache lines. Each has a 32-bit word for each output, and each byte of a
// word is for one of four neighbouring inputs, a quad. A level is cut into fields of 8, 4, 2 and 1
// bits, and the lines for one width hold that field of each of the block's quads in turn.
struct Field {
    int line, bit;   // where it is stored
    int place;       // its lowest bit in the level
};

constexpr Field field_of(int bits, int width, int quad) {
    int place = bits & ~(2 * width - 1);
    return {place + quad * width / 8, quad * width % 8, place};
}

constexpr uint32_t in_each_byte(int width) { return ((1u << width) - 1) * 0x01010101u; }

constexpr int kQuads = kBlock / 4;

template <int kBits>
struct PackedLevels {
    static constexpr int kPlaneCount = kBits == 8 ? kPlanes : kBits, kSliceLines = kBits / kPlaneCount;
    static constexpr size_t kSliceBytes = 64 * kSliceLines;

    static INLINE size_t line_offset(size_t plane_bytes, int line) {
        return line / kSliceLines * plane_bytes + line % kSliceLines * 64;
    }

    static INLINE Quads load_levels(const uint8_t* slice, size_t plane_bytes, int quad) {
        Quads quads{};
        UNROLL for (int width = 8; width > 0; width /= 2) {
            if (!(kBits & width)) continue;
            Field field = field_of(kBits, width, quad);
            FOR_PARTS {
                Bits words = read<Bits>(slice + line_offset(plane_bytes, field.line) + part * sizeof(Bits));
                words = field.bit >= field.place ? words >> (field.bit - field.place) : words << (field.place - field.bit);
                quads.parts[part] |= words & (in_each_byte(width) << field.place);
            }
        }
        return quads;
    }

    // For panel `p` of a tile. It fetches what lies ahead of the quad too.
    template <class F, int R, int P>
    static INLINE Quads stream_levels(const Tile& tile, int b, int p, int quad) {
        int line = quad * kBits / kQuads;
        if ((quad + 1) * kBits / kQuads > line) fetch_line<F, R, P>(tile, b, line * P + p);
        return load_levels(slice_at<F, P>(tile, 0, b, p), tile.plane_bytes, quad);
    }

    // One block, from `quads`. A Word is one output's, or a vector of neighbouring ones'.
    template <class Word>
    static INLINE void store_levels(uint8_t* slice, size_t plane_bytes, const Word (&quads)[kQuads]) {
        Word words[kBits] = {};
        UNROLL for (int quad = 0; quad < kQuads; quad++)
            UNROLL for (int width = 8; width > 0; width /= 2) {
                if (!(kBits & width)) continue;
                Field field = field_of(kBits, width, quad);
                words[field.line] |= (quads[quad] >> field.place & in_each_byte(width)) << field.bit;
            }
        UNROLL for (int line = 0; line < kBits; line++) write(slice + line_offset(plane_bytes, line), words[line]);
    }
};
