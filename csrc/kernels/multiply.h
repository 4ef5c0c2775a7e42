// Rows times a weight matrix, in tiles of a few rows by kTilePanels with the sums in registers.
// Every tile height does the same arithmetic for an output, so heights are chosen for speed alone.

// L2 can wait for more lines than L1 can. So with kFetchThroughL2, weights are fetched into L2 from
// far ahead, and from there into L1 just in time. Tall float tiles have no slots to spare for that.
constexpr Level first_level(Format format, int rows) {
    return kFetchThroughL2 && (format >= Format::int8 || rows <= 8) ? kL2 : kL1;
}

// Bytes in each plane: the best on Zen 4 through L2, on Zen 5 with AVX-512, and on Zen 3 with AVX2.
constexpr size_t kFromL2Distance = 384;
constexpr size_t prefetch_distance(Level into) { return into == kL2 ? 4096 : kTilePanels == 2 ? 1792 : 1280; }

struct Tile {
    const uint8_t* slices;   // the tile's first, in the first plane
    size_t plane_bytes;
    const uint16_t* scales;
    int blocks;
    const uint8_t* rows;
    size_t row_stride;   // bytes
    float* out;
    size_t out_stride;   // floats
    // How far into each plane, from `slices`, to prefetch, and how that moves with each block.
    // Without it, loads wait behind the arithmetic and the two do not overlap.
    size_t ahead, ahead_step;
};

// Fetches the `line`th cache line that lies ahead of block `b`, taking the planes in turn.
template <Format F, int R, int P>
INLINE void fetch_line(const Tile& tile, int b, size_t line) {
    size_t offset = line % kPlanes * tile.plane_bytes + line / kPlanes * 64;
    fetch<first_level(F, R)>(tile.slices, tile.ahead + offset);
    if constexpr (first_level(F, R) == kL2) fetch(tile.slices, b * P * kSliceBytes[int(F)] + kFromL2Distance + offset);
}

template <Format F>
INLINE Lanes load_weights(const uint8_t* slice, int p, int k) {
    if constexpr (F == Format::f32) return load(reinterpret_cast<const float*>(slice) + k * kPanel);
    if constexpr (F == Format::f16) return load_f16(reinterpret_cast<const uint16_t*>(slice) + k * kPanel);
    if constexpr (F == Format::bf16) return load_bf16(reinterpret_cast<const uint16_t*>(slice), p, k);
}

template <Format F, int P>
INLINE const uint8_t* slice_at(const Tile& tile, int plane, int b, int p) {
    return tile.slices + plane * tile.plane_bytes + (b * P + p) * kSliceBytes[int(F)];
}

template <Format F, int R, int P>
INLINE void add_float_block(const Tile& tile, int b, Lanes (&sums)[R][P]) {
    constexpr int kLineSteps = F == Format::f32 ? 1 : 2, kLines = kSlice * P / kLineSteps;
    UNROLL_BY(kFloatPlanesUnrolled) for (int plane = 0; plane < kPlanes; plane++) {
        UNROLL for (int i = 0; i < kSlice; i++) {
            int k = plane * kSlice + i;
            Lanes weights[P];
            FOR_PANELS {
                if ((i * P + p) % kLineSteps == 0)
                    fetch_line<F, R, P>(tile, b, size_t(plane) * kLines + (i * P + p) / kLineSteps);
                weights[p] = load_weights<F>(slice_at<F, P>(tile, plane, b, p), p, i);
            }
            FOR_ROWS {
                auto* row = reinterpret_cast<const float*>(tile.rows + r * tile.row_stride) + b * kBlock;
                FOR_PANELS sums[r][p] = fma(weights[p], splat(row[k]), sums[r][p]);
            }
        }
    }
}

template <int R, int P>
INLINE void add_int8_block(const Tile& tile, int b, Lanes (&sums)[R][P]) {
    Int8Dot dots[R][P];
    FOR_ROWS FOR_PANELS dots[r][p].start();
    UNROLL for (int plane = 0; plane < kPlanes; plane++) {
        UNROLL for (int i = 0; i < kSlice / 2; i++) {
            int k = plane * kSlice + 2 * i;
            if (k * P % 4 == 0) fetch_line<Format::int8, R, P>(tile, b, k * P / 4);
            Int8Dot::Weights weights[P];
            FOR_PANELS {
                auto* slice = reinterpret_cast<const Int8Slice*>(slice_at<Format::int8, P>(tile, plane, b, p));
                weights[p] = Int8Dot::load((*slice)[i]);
            }
            FOR_ROWS {
                auto* row = reinterpret_cast<const int16_t*>(tile.rows + r * tile.row_stride) + b * kBlock;
                FOR_PANELS dots[r][p].add(weights[p], row + k);
            }
        }
    }
    fetch<first_level(Format::int8, R)>(tile.scales, tile.ahead / 4);
    FOR_PANELS {
        Lanes scales = load_f16(tile.scales + (b * P + p) * kPanel);
        FOR_ROWS sums[r][p] = fma(dots[r][p].total(), scales, sums[r][p]);
    }
}

template <Format F, int R, int P>
INLINE void add_byte_block(const Tile& tile, int b, Lanes (&sums)[R][P]) {
    constexpr int kQuadBytes = kSliceBytes[int(F)] / 2, kLines = kSliceBytes[int(F)] / 64;
    const InputBlock* inputs[R];
    FOR_ROWS inputs[r] = reinterpret_cast<const InputBlock*>(tile.rows + r * tile.row_stride) + b;
    ByteDot<F> dots[R][P];
    FOR_ROWS FOR_PANELS dots[r][p].start(*inputs[r]);
    UNROLL for (int plane = 0; plane < kPlanes; plane++) {
        UNROLL for (int i = 0; i < kSlice / 4; i++) {
            typename ByteDot<F>::Weights weights[P];
            FOR_PANELS {
                if (i < kLines) fetch_line<F, R, P>(tile, b, (plane * kLines + i) * P + p);
                weights[p] = ByteDot<F>::load(slice_at<F, P>(tile, plane, b, p) + i * kQuadBytes);
            }
            FOR_ROWS FOR_PANELS dots[r][p].add(weights[p], inputs[r]->values + plane * kSlice + 4 * i);
        }
    }
    fetch<first_level(F, R)>(tile.scales, tile.ahead / (2 * kLines));
    FOR_PANELS {
        Lanes scales = load_f16(tile.scales + (b * P + p) * kPanel);
        FOR_ROWS sums[r][p] = fma(dots[r][p].total(*inputs[r]), scales, sums[r][p]);
    }
}

template <Format F, int R, int P = kTilePanels>
__attribute__((noinline)) void run_tile(Tile tile) {
    Lanes sums[R][P];
    FOR_ROWS FOR_PANELS sums[r][p] = splat(0);
    for (int b = 0; b < tile.blocks; b++, tile.ahead += tile.ahead_step) {
        if constexpr (F == Format::int8) add_int8_block(tile, b, sums);
        else if constexpr (F > Format::int8) add_byte_block<F>(tile, b, sums);
        else add_float_block<F>(tile, b, sums);
    }
    FOR_ROWS FOR_PANELS {
        if constexpr (F >= Format::int8) {
            constexpr size_t kBlockBytes = F == Format::int8 ? kBlock * sizeof(int16_t) : sizeof(InputBlock);
            const uint8_t* row = tile.rows + r * tile.row_stride;
            sums[r][p] = sums[r][p] * splat(read<float>(row + tile.blocks * kBlockBytes));
        }
        store(tile.out + r * tile.out_stride + p * kPanel, sums[r][p]);
    }
}

// One tile prefetches a little way in front of itself. Several tiles reuse their panels from cache,
// and each fetches its share of the next ones, so that memory is busy throughout.
template <Format F>
void multiply_as(const MatrixView& matrix, int first, int last, const Inputs& inputs, float* out,
                 size_t out_stride) {
    constexpr size_t kBytes = kSliceBytes[int(F)];
    constexpr int kTallest = F >= Format::int8 ? kIntegerTileRows : kFloatTileRows;
    int tiles = (inputs.rows + kTallest - 1) / kTallest, blocks = matrix.inputs / kBlock;
    size_t span = blocks * kBytes * kTilePanels, step = (kBytes * kTilePanels + tiles - 1) / tiles;
    for (int panel = first * kBand / kPanel; panel < last * kBand / kPanel; panel += kTilePanels) {
        size_t block = size_t(panel) * blocks;
        for (int t = 0, row = 0; t < tiles; t++) {
            int rows = (inputs.rows - row + tiles - t - 1) / (tiles - t);
            Tile tile{matrix.planes + block * kBytes, matrix.plane_bytes,
                      matrix.scales + (F >= Format::int8 ? block * kPanel : 0), blocks,
                      inputs.data + row * inputs.stride, inputs.stride,
                      out + row * out_stride + panel * kPanel, out_stride,
                      tiles == 1 ? prefetch_distance(first_level(F, rows)) : span + span * t / tiles, step};
            with_rows<kTallest>(rows, [&](auto r) { run_tile<F, r.value>(tile); });
            row += rows;
        }
    }
}

void multiply(const MatrixView& matrix, int first, int last, const Inputs& inputs, float* out,
              size_t out_stride) {
    constexpr decltype(Kernels::multiply) kByFormat[] = {
        multiply_as<Format::f32>, multiply_as<Format::f16>, multiply_as<Format::bf16>,
        multiply_as<Format::int8>, multiply_as<Format::int4>, multiply_as<Format::w8a8>};
    kByFormat[int(matrix.format)](matrix, first, last, inputs, out, out_stride);
}
