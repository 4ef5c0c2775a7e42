// Rows times a weight matrix, a few panels at a time. If there are several tiles, they take turns on a
// chunk of the inputs, whose weights they share from L1.

// In stripes, which is about 18 KB of weights with AVX-512. On Skylake, whole rows of floats are up to 20% slower.
constexpr int kIntegerChunk = 4, kFloatChunk = 2;
// The most lines in a panel's expanded stripe. Only AVX-512 expands floats.
constexpr int kStripeLines = kWidePanels > 1 ? 128 : 64;

// What a product needs to know of a weight format; see quant/formats.h.
struct Product {
    int stripe, input_span;  // inputs
    uint32_t slice_bytes;
    uint32_t block_header_bytes;  // a block's share of the headers of kTilePanels
    bool has_row_scale;
    void (*unpack_scales)(const uint8_t* headers, int inputs, Quads* scales);
    void (*expand)(const uint8_t* slices, size_t plane_bytes, int blocks, const Quads* scales, Quads* out);
    int panel_scales;  // lines
    Tiles tiles;
};

// Panels [panel, end), P at a time, for at most kHeldRows. A stream is kTilePanels, as they are stored.
template <bool Wide, int P = Wide ? kWidePanels : kTilePanels>
NOINLINE void multiply_panels(const Product& product, const MatrixView& matrix, int panel, int end, const Inputs& inputs,
                              float* out, size_t out_stride) {
    constexpr int kStreams = P / kTilePanels;
    alignas(64) Lanes sums[kHeldRows * P];
    alignas(64) Quads scales[Wide ? P * kStripeScales : 1], expanded[Wide ? P * kStripeLines : 1];
    const TileHeights& heights = Wide ? product.tiles.wide : product.tiles.narrow;
    int tiles = 1, height = inputs.rows, taller = 0;
    int stripes = (matrix.inputs - 1) / product.stripe + 1, chunk_stripes = stripes;
    if (height > heights.tallest) {
        tiles = (inputs.rows - 1) / heights.tallest + 1, height = inputs.rows / tiles, taller = inputs.rows % tiles;
        chunk_stripes = lesser(stripes, Wide ? 1 : product.block_header_bytes ? kIntegerChunk : kFloatChunk);
    }
    int chunk = chunk_stripes * product.stripe;

    // These bytes are in each plane. Each tile fetches its share of a later chunk, so that memory is busy throughout.
    uint32_t block_bytes = kTilePanels * product.slice_bytes, step = (block_bytes / 4 - 1) / (tiles / kStreams) + 1;
    size_t blocks = matrix.inputs / kBlock, stream_bytes = blocks * block_bytes,
           lead = chunk / 8 * (block_bytes / 4 - !Wide * step);
    size_t stream_headers = blocks * product.block_header_bytes;
    Tile tile;
    tile.plane_bytes = matrix.plane_bytes, tile.ahead_step = step, tile.stripe_stride = inputs.stripe_stride;

    for (; panel < end; panel += P) {
        for (int row = 0; row < inputs.rows; row++) {
            FOR_PANELS sums[row * P + p] = splat(0);
            hide(row);  // memset would be slower
        }
        const uint8_t* start = matrix.planes + panel / kTilePanels * stream_bytes;
        for (int first = 0, stripe = 0, fetched_rows = 0; first < matrix.inputs; first += chunk, stripe += chunk_stripes) {
            size_t block = first / kBlock;
            int count = lesser(chunk, matrix.inputs - first);
            const uint8_t* slices = start + block * block_bytes;
            const uint8_t* headers = matrix.scales + panel / kTilePanels * stream_headers + block * product.block_header_bytes;
            for (int stream = 0; Wide && stream < kStreams; stream++) {
                Quads *own_scales = scales + stream * kTilePanels * product.panel_scales, *own = expanded + stream * kTilePanels;
                if (product.unpack_scales) product.unpack_scales(headers + stream * stream_headers, count, own_scales);
                product.expand(slices + stream * stream_bytes, matrix.plane_bytes, count / kBlock, own_scales, own);
            }
            bool is_last = first + count == matrix.inputs;
            uintptr_t ahead = Wide && is_last ? uintptr_t(start) + kStreams * stream_bytes : uintptr_t(slices) + lead;
            tile.weights = Wide ? static_cast<const void*>(expanded) : slices;
            tile.spans = count >> __builtin_ctz(product.input_span);
            tile.inputs = inputs.data + stripe * inputs.stripe_stride, tile.sums = sums;
            for (int t = 0; t < tiles; t++) {
                int rows = height + (t < taller);
                tile.scales = Wide ? static_cast<const void*>(scales) : headers;
                tile.ahead = ahead + t % kStreams * stream_bytes + t / kStreams * (count / 8 * step);
                for (int last = lesser(fetched_rows + 2, inputs.rows); Wide && fetched_rows < last; fetched_rows++)
                    FOR_PANELS fetch<kL2>(out + fetched_rows * out_stride + panel * kPanel, 64 * p);
                heights.by_rows[rows - 1](tile);
                tile.inputs += rows * inputs.row_stride, tile.sums += rows * P;
            }
        }
        const uint8_t* spare_stripe = inputs.data + stripes * inputs.stripe_stride;
        for (int row = 0; row < inputs.rows; row++) {
            Lanes scale = splat(product.has_row_scale ? read<float>(spare_stripe + row * inputs.row_stride) : 1);
            FOR_PANELS store(out + row * out_stride + (panel + p) * kPanel, sums[row * P + p] * scale);
        }
    }
}

NOINLINE void multiply(const Product& product, const MatrixView& matrix, int first, int last, Inputs inputs, float* out,
                       size_t out_stride) {
    static_assert(kManyRows >= (kTileRows - 1) * (kTileRows - 2), "every wide tile has one of the two greatest heights");
    int panel = first * kBand / kPanel, end = last * kBand / kPanel, left = inputs.rows;
    int wide_end = product.tiles.wide.tallest && left >= kManyRows ? end - (end - panel) % kWidePanels : panel;
    for (int parts = (left + kHeldRows - 1) / kHeldRows; parts > 0; parts--) {
        inputs.rows = parts > 1 ? left / parts : left;
        if (panel < wide_end) multiply_panels<true>(product, matrix, panel, wide_end, inputs, out, out_stride);
        if (wide_end < end) multiply_panels<false>(product, matrix, wide_end, end, inputs, out, out_stride);
        left -= inputs.rows, inputs.data += inputs.rows * inputs.row_stride, out += inputs.rows * out_stride;
    }
}

// The scales of kTilePanels, whose spans take turns in `headers`.
template <class F> void unpack_scales(const uint8_t* __restrict headers, int inputs, Quads* __restrict scales) {
    constexpr int kLines = F::kSpan / F::Activations::Span::kInputs * F::kSpanScales;
    constexpr int kSpans = F::Activations::kStripe / F::kSpan;
    constexpr size_t kBytes = kTilePanels * F::kScaleBytes;
    UNROLL for (int span = 0; span < kSpans; span++) {
        if (span > 0 && span * F::kSpan == inputs) return;
        UNROLL for (size_t at = (span * kBytes + 63) / 64 * 64; at < (span + 1) * kBytes; at += 64)
            fetch(headers, kTilePanels * 1024 + at);
        UNROLL for (int p = 0; p < kTilePanels; p++)
            F::unpack_header(headers + span * kBytes + p * F::kScaleBytes, scales + (p * kSpans + span) * kLines);
    }
}

// A format's row of the table of kernels, with the tiles of an instruction set.
template <class F, class Set> struct GemmOf {
    using Activations = typename F::Activations;
    static constexpr int kInputSpan = Activations::Span::kInputs,
                         kPanelScales = Activations::kStripe / kInputSpan * F::kSpanScales;
    static_assert(kPanelScales <= kStripeScales);

    static constexpr Product product() {
        Product product{Activations::kStripe,      kInputSpan, F::kSliceBytes, kTilePanels * F::kScaleBytes * kBlock / F::kSpan,
                        Activations::kHasRowScale, nullptr,    nullptr,        kPanelScales,
                        Set::template tiles<F>()};
        if constexpr (Set::template tiles<F>().wide.tallest > 0) {
            product.expand = F::expand;
            if constexpr (F::kScaleBytes > 0) product.unpack_scales = unpack_scales<F>;
        }
        return product;
    }

    static void run(const MatrixView& matrix, int first, int last, const Inputs& inputs, float* out, size_t out_stride) {
        static constexpr Product kProduct = product();
        multiply(kProduct, matrix, first, last, inputs, out, out_stride);
    }

    static constexpr Gemm gemm() {
        using Storage = typename F::Storage;
        Gemm gemm{F::kName,
                  F::kSpan,
                  F::kPlaneCount,
                  F::kSliceBytes,
                  F::kScaleBytes,
                  F::kStoredBytes,
                  Activations::kBits,
                  Activations::kStripe,
                  kStripeBytes<Activations>,
                  nullptr,
                  nullptr,
                  unpack<Storage>,
                  Activations::prepare,
                  run};
        if constexpr (F::kFromFloats) gemm.pack = pack<Storage>;
        if constexpr (F::kStoredBytes > 0) gemm.repack = F::repack;
        return gemm;
    }
};
