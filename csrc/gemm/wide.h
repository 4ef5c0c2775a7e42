// Many rows times a weight matrix. A chunk of kWidePanels is expanded once into the form that the
// dot product reads, and every row then reuses it from cache. The bits are those of tile.h.
//
// A core that shares its front end with another hyperthread is bound by instructions issued, and not
// by multiplies. So this tile is wide: on AVX-512, 4 panels by 6 rows take 10 loads for 24 products,
// where 2 by 12 take 14, and unpack the weights each time.

// The rows that share one expansion.
constexpr int kWideRows = 96;
// On Ice Lake, half as much and twice as much are both a little slower.
constexpr size_t kChunkBytes = 34 << 10;

// Fetches the stored weights of the next chunk, a little at each call.
template <class F>
struct Lookahead {
    const uint8_t* slices;
    size_t plane_bytes, ahead, step;

    INLINE void operator()() {
        UNROLL for (int plane = 0; plane < F::kPlaneCount; plane++) fetch<kL2>(slices, ahead + plane * plane_bytes);
        ahead += step;
    }
};

template <class F>
struct WideTile {
    const typename F::Expanded* spans;
    int count;
    const uint8_t* rows;   // from the chunk's first input
    size_t row_stride;     // bytes
    Lanes (*sums)[kWidePanels];
    Lookahead<F> lookahead;
};

template <class F, int R, int P = kWidePanels>
__attribute__((noinline)) void run_wide_tile(const WideTile<F>& given) {
    WideTile<F> tile = given;
    Rows<R> rows(tile.rows, tile.row_stride);
    auto add_spans = [&](Lanes (*sums)[P]) __attribute__((always_inline)) {
        for (int span = 0; span < tile.count; span++) {
            F::add_expanded(tile.spans[span], rows, sums, tile.lookahead);
            rows.advance(F::kSpan / kBlock * F::Activations::kBlockBytes);
        }
    };
    if constexpr (F::kSumsInMemory) return add_spans(tile.sums);
    Lanes sums[R][P];
    FOR_ROWS FOR_PANELS sums[r][p] = tile.sums[r][p];
    add_spans(sums);
    FOR_ROWS FOR_PANELS tile.sums[r][p] = sums[r][p];
}

// From `panel`, for rows that are at most kWideRows and at least kManyRows.
template <class F, int P = kWidePanels>
void multiply_wide(const MatrixView& matrix, int panel, const Inputs& inputs, float* out, size_t out_stride) {
    constexpr int kTallest = F::kWideTileRows, kStreams = P / kTilePanels, kBlocks = F::kSpan / kBlock;
    constexpr int kChunk = kChunkBytes > sizeof(typename F::Expanded) ? kChunkBytes / sizeof(typename F::Expanded) : 1;
    constexpr size_t kSpanBytes = kBlocks * kTilePanels * F::kSliceBytes, kScaleBytes = kTilePanels * F::kScaleBytes;
    static_assert(kManyRows >= kTallest * (kTallest - 1), "every tile has one of the two greatest heights");
    typename F::Expanded chunk[kChunk];
    Lanes sums[kWideRows][P];
    __builtin_memset(sums, 0, inputs.rows * sizeof *sums);
    int spans = matrix.inputs / F::kSpan, tiles = (inputs.rows + kTallest - 1) / kTallest, turns = tiles / kStreams;
    int tall_tiles = inputs.rows - tiles * (kTallest - 1), results = 0, results_per_tile = kTallest * kChunk / spans + 1;
    size_t share = kChunk * kSpanBytes / turns;
    Tile stored[kStreams];
    for (int stream = 0; stream < kStreams; stream++) stored[stream] = tile_at<F>(matrix, panel + stream * kTilePanels);

    for (int first = 0; first < spans; first += kChunk) {
        int count = lesser(kChunk, spans - first);
        for (int span = 0; span < count; span++)
            UNROLL for (int p = 0; p < P; p++)
                F::expand(stored[p / kTilePanels], (first + span) * kBlocks, p % kTilePanels, chunk[span], p);
        size_t next = first + count < spans ? first + count : kStreams * spans, step = share / (count * F::kLookaheads);
        for (int t = 0, row = 0; t < tiles; t++) {
            int rows = t < tall_tiles ? kTallest : kTallest - 1, turn = t / kStreams;
            const Tile& stream = stored[t % kStreams];
            for (size_t at = turn * 64; at < kChunk * kScaleBytes + 63; at += turns * 64) fetch<kL2>(stream.scales, next * kScaleBytes + at);
            for (int end = lesser(results + results_per_tile, inputs.rows); results < end; results++)
                UNROLL for (int p = 0; p < P; p++) fetch<kL2>(out + results * out_stride + panel * kPanel, 64 * p);
            WideTile<F> tile{chunk, count, inputs.data + row * inputs.stride + first * kBlocks * F::Activations::kBlockBytes,
                             inputs.stride, sums + row,
                             {stream.slices, matrix.plane_bytes, next * kSpanBytes + turn * share, step}};
            (rows == kTallest ? run_wide_tile<F, kTallest> : run_wide_tile<F, kTallest - 1>)(tile);
            row += rows;
        }
    }
    for (int r = 0; r < inputs.rows; r++)
        for (int p = 0; p < P; p++)
            store(out + r * out_stride + (panel + p) * kPanel,
                  F::Activations::finish(sums[r][p], inputs.data + r * inputs.stride, matrix.inputs));
}
