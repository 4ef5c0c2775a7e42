// Rows times a weight matrix, in tiles of a few rows by kTilePanels with the sums in registers.
// Every tile height does the same arithmetic for an output, so heights are chosen for speed alone.
// F is a weight format; see quant/formats.h.
//
// Tried with no clear gain. On Zen 3, from six rows up, tiles run within about a tenth of their speed
// on cached weights, and other prefetch hints or orders of instructions gain 3% at most. On Zen 5:
// taller tiles, packed inputs, a farther prefetch into L1, and taking a long row's inputs in parts.
// On Ice Lake: full unrolling and 8-row tiles. There the bf16 tile reaches about 75% of the FMA peak
// on cached weights, and about 55% with 8,192 inputs.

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
    const uint8_t* rows;
    size_t row_stride;   // bytes
    float* out;
    size_t out_stride;   // floats
    // How far into each plane, from `slices`, to prefetch, and how that moves with each block.
    // Without it, loads wait behind the arithmetic and the two do not overlap.
    size_t ahead, ahead_step;
};

// Fetches the `line`th cache line that lies ahead of block `b`, taking the planes in turn.
template <class F, int R, int P>
INLINE void fetch_line(const Tile& tile, int b, size_t line) {
    size_t offset = line % F::kPlaneCount * tile.plane_bytes + line / F::kPlaneCount * 64;
    fetch<first_level<F>(R)>(tile.slices, tile.ahead + offset);
    if constexpr (first_level<F>(R) == kL2) fetch(tile.slices, b * P * F::kSliceBytes + kFromL2Distance + offset);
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
    for (int b = 0; b < tile.blocks; b += kBlocks, tile.ahead += kBlocks * tile.ahead_step) F::add_span(tile, b, sums);
    FOR_ROWS FOR_PANELS {
        if constexpr (F::kScaleBytes > 0) {
            const uint8_t* row = tile.rows + r * tile.row_stride;
            sums[r][p] = sums[r][p] * splat(read<float>(row + tile.blocks * F::Activations::kBlockBytes));
        }
        store(tile.out + r * tile.out_stride + p * kPanel, sums[r][p]);
    }
}

// One tile prefetches a little way in front of itself. Several tiles reuse their panels from cache,
// and each fetches its share of the next ones, so that memory is busy throughout.
template <class F>
void multiply(const MatrixView& matrix, int first, int last, const Inputs& inputs, float* out,
              size_t out_stride) {
    constexpr size_t kBytes = F::kSliceBytes;
    constexpr int kTallest = F::kTallestTile;
    int tiles = (inputs.rows + kTallest - 1) / kTallest, blocks = matrix.inputs / kBlock;
    size_t span = blocks * kBytes * kTilePanels, step = (kBytes * kTilePanels + tiles - 1) / tiles;
    for (int panel = first * kBand / kPanel; panel < last * kBand / kPanel; panel += kTilePanels) {
        size_t block = size_t(panel) * blocks;
        for (int t = 0, row = 0; t < tiles; t++) {
            int rows = (inputs.rows - row + tiles - t - 1) / (tiles - t);
            Tile tile{matrix.planes + block * kBytes, matrix.plane_bytes,
                      matrix.scales + block * kBlock / F::kSpan * F::kScaleBytes, blocks,
                      inputs.data + row * inputs.stride, inputs.stride,
                      out + row * out_stride + panel * kPanel, out_stride,
                      tiles == 1 ? prefetch_distance(first_level<F>(rows)) : span + span * t / tiles, step};
            with_rows<kTallest>(rows, [&](auto r) { run_tile<F, r.value>(tile); });
            row += rows;
        }
    }
}
