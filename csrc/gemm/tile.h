// A few rows times a weight matrix, in tiles of kTilePanels that read the weights as they are stored.
//
// Tried with no clear gain. On Zen 3, from six rows up, tiles run within about a tenth of their speed
// on cached weights, and other prefetch hints or orders of instructions gain 3% at most. On Zen 5:
// taller tiles, packed inputs, a farther prefetch into L1, and taking a long row's inputs in parts.
// On Ice Lake: full unrolling, 8-row tiles, broadcasts folded into the multiplies, and keeping a block's
// weights in registers while the rows stream past.

// L2 can wait for more lines than L1 can. So with kFetchThroughL2, weights are fetched into L2 from
// far ahead, and from there into L1 just in time. Tall float tiles have no slots to spare for that.
template <class F>
constexpr Level first_level(int rows) {
    return kFetchThroughL2 && (F::kScaleBytes > 0 || rows <= 8) ? kL2 : kL1;
}

// Bytes in each plane: the best on Zen 4 through L2, on Zen 5 with AVX-512, and on Zen 3 with AVX2.
constexpr size_t kFromL2Distance = 384;
constexpr size_t prefetch_distance(Level into) { return into == kL2 ? 4096 : kTilePanels == 2 ? 1792 : 1280; }

struct Tile {
    const uint8_t* slices;   // the tile's first, in the first plane
    size_t plane_bytes;
    const uint8_t* scales;
    int blocks;
    const uint8_t* rows = nullptr;
    size_t row_stride = 0;   // bytes
    float* out = nullptr;
    size_t out_stride = 0;   // floats
    // How far into each plane, from `slices`, to prefetch, and how that moves with each block.
    // Without it, loads wait behind the arithmetic and the two do not overlap.
    size_t ahead = 0, ahead_step = 0;
};

// Where a tile's rows of activations lie. With AVX-512's tiles, a pointer for each would not leave
// enough registers, so three rows share one, and the load adds the stride.
template <int R>
struct Rows {
    static constexpr int kShare = kTilePanels > 1 ? 3 : 1, kBases = (R + kShare - 1) / kShare;
    const uint8_t* bases[kBases];
    size_t stride;

    INLINE Rows(const uint8_t* first, size_t row_stride) : stride(row_stride) {
        UNROLL for (int i = 0; i < kBases; i++) bases[i] = first + i * kShare * stride;
    }
    template <class T>
    INLINE const T& at(int r) const { return *reinterpret_cast<const T*>(bases[r / kShare] + r % kShare * stride); }
    INLINE void advance(size_t bytes) {
        UNROLL for (int i = 0; i < kBases; i++) bases[i] += bytes;
    }
    // Called between reads of a row, it keeps the compiler from holding their addresses in more registers.
    INLINE void hide() {
        if constexpr (kShare > 1) UNROLL for (int i = 0; i < kBases; i++) asm("" : "+r"(bases[i]));
    }
};

// Fetches the `line`th cache line that lies ahead of block `b`, taking the planes in turn.
template <class F, int R, int P>
INLINE void fetch_line(const Tile& tile, int b, size_t line, size_t skipped_bytes = 0) {
    size_t offset = skipped_bytes + line % F::kPlaneCount * tile.plane_bytes + line / F::kPlaneCount * 64;
    fetch<first_level<F>(R)>(tile.slices, tile.ahead + offset);
    if constexpr (first_level<F>(R) == kL2) fetch(tile.slices, b * P * F::kSliceBytes + kFromL2Distance + offset);
}

// Fetches the scales that lie as far ahead as the slices that are fetched.
template <class F, int R, int P>
INLINE void fetch_scales(const Tile& tile) {
    UNROLL for (size_t at = 0; at < P * F::kScaleBytes; at += 64)
        fetch<first_level<F>(R)>(tile.scales, tile.ahead * F::kScaleBytes / (F::kSpan / kBlock * F::kSliceBytes) + at);
}

template <class F, int P>
INLINE const uint8_t* slice_at(const Tile& tile, int plane, int b, int p) {
    return tile.slices + plane * tile.plane_bytes + (b * P + p) * F::kSliceBytes;
}

template <class F, int R, int P = kTilePanels>
__attribute__((noinline)) void run_tile(Tile tile) {
    Lanes sums[R][P];
    FOR_ROWS FOR_PANELS sums[r][p] = splat(0);
    constexpr int kBlocks = F::kSpan / kBlock;
    if constexpr (F::kSumsInMemory && R * P * kParts > 8) asm("" : : "r"(sums) : "memory");
    Rows<R> rows(tile.rows, tile.row_stride);
    for (int b = 0; b < tile.blocks; b += kBlocks, tile.ahead += kBlocks * tile.ahead_step) {
        F::add_span(tile, b, rows, sums);
        if constexpr (F::kSumsInMemory && R * P * kParts > 8) asm("" : : : "memory");
        rows.advance(kBlocks * F::Activations::kBlockBytes);
    }
    FOR_ROWS FOR_PANELS
        store(tile.out + r * tile.out_stride + p * kPanel,
              F::Activations::finish(sums[r][p], tile.rows + r * tile.row_stride, tile.blocks * kBlock));
}

// The weights of the tiles that start at `panel`, with no rows yet.
template <class F>
INLINE Tile tile_at(const MatrixView& matrix, int panel) {
    size_t block = size_t(panel) * (matrix.inputs / kBlock);
    return {matrix.planes + block * F::kSliceBytes, matrix.plane_bytes, matrix.scales + block * kBlock / F::kSpan * F::kScaleBytes,
            matrix.inputs / kBlock};
}

// One tile prefetches a little way in front of itself. Several tiles reuse their panels from cache,
// and each fetches its share of the next ones, so that memory is busy throughout.
template <class F>
INLINE void multiply_tiles(const MatrixView& matrix, int panel, const Inputs& inputs, float* out, size_t out_stride) {
    constexpr size_t kBytes = F::kSliceBytes * kTilePanels;
    constexpr int kTallest = F::kTallestTile;
    int tiles = (inputs.rows + kTallest - 1) / kTallest;
    Tile tile = tile_at<F>(matrix, panel);
    tile.row_stride = inputs.stride;
    tile.out_stride = out_stride;
    for (int t = 0, row = 0; t < tiles; t++) {
        int rows = (inputs.rows - row + tiles - t - 1) / (tiles - t);
        tile.rows = inputs.data + row * inputs.stride;
        tile.out = out + row * out_stride + panel * kPanel;
        tile.ahead = tiles == 1 ? prefetch_distance(first_level<F>(rows)) : tile.blocks * kBytes * (tiles + t) / tiles;
        tile.ahead_step = (kBytes + tiles - 1) / tiles;
        with_rows<kTallest>(rows, [&](auto r) { run_tile<F, r.value>(tile); });
        row += rows;
    }
}
