// int8: 8-bit weights times 16-bit activations. On AVX2 that takes as many multiplies as unbounded
// 8-bit activations would, and loses less.

struct Int8 : SlicedFormat<Int8> {
    // Two neighbouring inputs for each output.
    using Slice = int8_t[kSlice / 2][kPanel][2];

    static constexpr const char* kName = "int8";
    static constexpr size_t kSliceBytes = sizeof(Slice), kScaleBytes = kPanel * sizeof(uint16_t);
    static constexpr int kTallestTile = kIntegerTileRows, kWideTileRows = 0;   // wide tiles were no faster
    static constexpr bool kSumsInMemory = false;
    using Activations = Int16Activations;

    static Lanes scale(const float (*weights)[kPanel]) {
        Lanes largest = splat(0);
        for (int k = 0; k < kBlock; k++) largest = max(largest, abs(load(weights[k])));
        return largest / splat(127);
    }

    static void pack_slice(const float (*weights)[kPanel], Lanes inverse, int, uint8_t* out) {
        int32_t levels[kSlice][kPanel];
        for (int k = 0; k < kSlice; k++) store_rounded(levels[k], load(weights[k]) * inverse, -127, 127);
        for (int k = 0; k < kSlice; k += 2, out += 2 * kPanel)
            for (int o = 0; o < kPanel; o++)
                write(out + 2 * o, uint16_t((levels[k][o] & 255) | (levels[k + 1][o] & 255) << 8));
    }

    static INLINE float weight_at(const uint8_t* slice, int, int lane, int k) {
        return (*reinterpret_cast<const Slice*>(slice))[k / 2][lane][k % 2];
    }

    template <int R, int P>
    static INLINE void add_span(const Tile& tile, int b, Rows<R> rows, Lanes (&sums)[R][P]) {
        Int8Dot dots[R][P];
        FOR_ROWS FOR_PANELS dots[r][p].start();
        UNROLL for (int plane = 0; plane < kPlanes; plane++) {
            UNROLL for (int i = 0; i < kSlice / 2; i++) {
                int k = plane * kSlice + 2 * i;
                if (k * P % 4 == 0) fetch_line<Int8, R, P>(tile, b, k * P / 4);
                Int8Dot::Weights weights[P];
                FOR_PANELS {
                    auto* slice = reinterpret_cast<const Slice*>(slice_at<Int8, P>(tile, plane, b, p));
                    weights[p] = Int8Dot::load((*slice)[i]);
                }
                FOR_ROWS FOR_PANELS dots[r][p].add(weights[p], rows.template at<int16_t[kBlock]>(r) + k);
            }
        }
        fetch<first_level<Int8>(R)>(tile.scales, tile.ahead / 4);
        FOR_PANELS {
            Lanes scales = load_f16(reinterpret_cast<const uint16_t*>(tile.scales) + (b * P + p) * kPanel);
            FOR_ROWS sums[r][p] = fma(dots[r][p].total(), scales, sums[r][p]);
        }
    }
};
