// What the formats of 4 or 8 unsigned bits share: their activations, and the dot product that every
// instruction set tunes as ByteDot. A slice has four neighbouring inputs for each output.

template <class F, int Bits>
struct ByteFormat {
    static constexpr size_t kSliceBytes = kSlice * kPanel * Bits / 8;
    static constexpr bool kScaled = true;
    using Activations = Int8Activations<Bits>;

    template <int R, int P>
    static INLINE void add_block(const Tile& tile, int b, Lanes (&sums)[R][P]) {
        constexpr int kQuadBytes = kSliceBytes / 2, kLines = kSliceBytes / 64;
        const InputBlock* inputs[R];
        FOR_ROWS inputs[r] = reinterpret_cast<const InputBlock*>(tile.rows + r * tile.row_stride) + b;
        ByteDot<Bits> dots[R][P];
        FOR_ROWS FOR_PANELS dots[r][p].start(*inputs[r]);
        UNROLL for (int plane = 0; plane < kPlanes; plane++) {
            UNROLL for (int i = 0; i < kSlice / 4; i++) {
                typename ByteDot<Bits>::Weights weights[P];
                FOR_PANELS {
                    if (i < kLines) fetch_line<F, R, P>(tile, b, (plane * kLines + i) * P + p);
                    weights[p] = ByteDot<Bits>::load(slice_at<F, P>(tile, plane, b, p) + i * kQuadBytes);
                }
                FOR_ROWS FOR_PANELS dots[r][p].add(weights[p], inputs[r]->values + plane * kSlice + 4 * i);
            }
        }
        fetch<first_level<F>(R)>(tile.scales, tile.ahead / (2 * kLines));
        FOR_PANELS {
            Lanes scales = load_f16(tile.scales + (b * P + p) * kPanel);
            FOR_ROWS sums[r][p] = fma(dots[r][p].total(*inputs[r]), scales, sums[r][p]);
        }
    }
};
