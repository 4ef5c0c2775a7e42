// Rows times a weight matrix, a few panels and one stripe at a time. The stripe's weights are then in
// L1 for all of its tiles, and the rows are one stream.

// The rows whose sums are held at once.
constexpr int kHeldRows = 96;
// The most lines that a panel's stripe has of unpacked scales, and of expanded weights.
constexpr int kStripeScales = 26, kStripeLines = kWidePanels > 1 ? 128 : 64;

// What a product needs to know of a weight format; see quant/formats.h.
struct Product {
    int span, stripe, input_span;   // inputs
    size_t slice_bytes, scale_bytes;
    bool has_row_scale;
    void (*unpack_scales)(const uint8_t* headers, int inputs, Quads* scales);
    void (*expand)(const uint8_t* slices, size_t plane_bytes, int blocks, const Quads* scales, Quads* out);
    int panel_scales;   // lines
    Tiles tiles;
};

// The sums of P panels, for at most kHeldRows.
template <bool Wide, int P = Wide ? kWidePanels : kTilePanels>
NOINLINE void multiply_panels(const Product& product, const MatrixView& matrix, int panel, const Inputs& inputs, float* out,
                              size_t out_stride) {
    constexpr int kStreams = P / kTilePanels;
    alignas(64) Lanes sums[kHeldRows * P];
    alignas(64) Quads scales[P * kStripeScales], expanded[Wide ? P * kStripeLines : 1];
    for (int row = 0; row < inputs.rows; row++) {
        FOR_PANELS sums[row * P + p] = splat(0);
        hide(row);   // memset would be slower
    }
    const TileHeights& heights = Wide ? product.tiles.wide : product.tiles.narrow;
    int tiles = (inputs.rows + heights.tallest - 1) / heights.tallest, height = inputs.rows / tiles, taller = inputs.rows % tiles;

    // In each plane. Each tile fetches its share of a later stripe, so that memory is busy throughout.
    size_t block_bytes = kTilePanels * product.slice_bytes, stream_bytes = matrix.inputs / kBlock * block_bytes;
    size_t stripe_bytes = product.stripe / kBlock * block_bytes, turns = tiles / kStreams, share = stripe_bytes / turns;
    size_t stream_headers = matrix.inputs / product.span * kTilePanels * product.scale_bytes;
    size_t stripe_headers = product.stripe / product.span * kTilePanels * product.scale_bytes;
    const uint8_t *start = matrix.planes + panel / kTilePanels * stream_bytes, *row_data = inputs.data;
    const uint8_t* headers = matrix.scales + panel / kTilePanels * stream_headers;
    Tile tile;
    tile.stored = start, tile.plane_bytes = matrix.plane_bytes, tile.ahead_step = (block_bytes / 4 + turns - 1) / turns;
    tile.scales = scales, tile.expanded = expanded;

    for (int first = 0, fetched_rows = 0; first < matrix.inputs; first += product.stripe) {
        int count = lesser(product.stripe, matrix.inputs - first);
        for (int stream = 0; stream < kStreams; stream++) {
            Quads* own_scales = scales + stream * kTilePanels * product.panel_scales;
            for (size_t at = 0; at < stripe_headers; at += 64) fetch(headers, stream * stream_headers + kTilePanels * 1024 + at);
            if (stripe_headers) product.unpack_scales(headers + stream * stream_headers, count, own_scales);
            if (Wide) product.expand(tile.stored + stream * stream_bytes, matrix.plane_bytes, count / kBlock, own_scales, expanded + stream * kTilePanels);
        }
        bool is_last = first + count == matrix.inputs;
        uintptr_t next = Wide && is_last ? uintptr_t(start) + kStreams * stream_bytes : uintptr_t(tile.stored) + stripe_bytes - !Wide * share;
        tile.spans = count >> __builtin_ctz(product.input_span), tile.inputs = row_data, tile.sums = sums;
        for (int t = 0; t < tiles; t++) {
            int rows = height + (t < taller);
            tile.ahead = next + t % kStreams * stream_bytes + t / kStreams * share;
            for (int end = lesser(fetched_rows + 2, inputs.rows); Wide && fetched_rows < end; fetched_rows++)
                FOR_PANELS fetch<kL2>(out + fetched_rows * out_stride, 64 * p);
            heights.by_rows[rows - 1](tile);
            tile.inputs += rows * inputs.row_stride, tile.sums += rows * P;
        }
        tile.stored += count / kBlock * block_bytes, row_data += inputs.stripe_stride;
        if (!is_last) headers += stripe_headers;
    }
    for (int row = 0; row < inputs.rows; row++, out += out_stride, row_data += inputs.row_stride) {
        Lanes scale = splat(product.has_row_scale ? read<float>(row_data) : 1);
        FOR_PANELS store(out + p * kPanel, sums[row * P + p] * scale);
    }
}

NOINLINE void multiply(const Product& product, const MatrixView& matrix, int first, int last, const Inputs& inputs, float* out,
                       size_t out_stride) {
    static_assert(kManyRows >= (kTileRows - 1) * (kTileRows - 2), "every wide tile has one of the two greatest heights");
    int parts = (inputs.rows + kHeldRows - 1) / kHeldRows, end = last * kBand / kPanel;
    for (int panel = first * kBand / kPanel; panel < end;) {
        bool is_wide = product.tiles.wide.tallest && inputs.rows >= kManyRows && panel + kWidePanels <= end;
        for (int part = 0, row = 0, rows; part < parts; part++, row += rows) {
            rows = (inputs.rows - row) / (parts - part);
            Inputs some{rows, inputs.row_stride, inputs.stripe_stride, inputs.data + row * inputs.row_stride};
            (is_wide ? multiply_panels<true> : multiply_panels<false>)(product, matrix, panel, some, out + row * out_stride + panel * kPanel, out_stride);
        }
        panel += is_wide ? kWidePanels : kTilePanels;
    }
}

// The scales of kTilePanels, whose spans take turns in `headers`.
template <class F>
void unpack_scales(const uint8_t* headers, int inputs, Quads* scales) {
    constexpr int kLines = F::kSpan / F::Activations::Span::kInputs * F::kSpanScales;
    for (int first = 0; first < inputs; first += F::kSpan, scales += kLines)
        UNROLL_BY(1) for (int p = 0; p < kTilePanels; p++, headers += F::kScaleBytes)
            F::unpack_header(headers, scales + p * F::Activations::kStripe / F::kSpan * kLines);
}

// A format's row of the table of kernels, with the tiles of an instruction set.
template <class F, class Set>
struct GemmOf {
    using Activations = typename F::Activations;
    static constexpr int kInputSpan = Activations::Span::kInputs, kPanelScales = Activations::kStripe / kInputSpan * F::kSpanScales;
    static_assert(kPanelScales <= kStripeScales);

    static constexpr Product product() {
        Product product{F::kSpan, Activations::kStripe, kInputSpan, F::kSliceBytes, F::kScaleBytes, Activations::kHasRowScale,
                        nullptr, nullptr, kPanelScales, Set::template tiles<F>()};
        if constexpr (F::kScaleBytes > 0) product.unpack_scales = unpack_scales<F>;
        if constexpr (Set::template tiles<F>().wide.tallest > 0) product.expand = F::expand;
        return product;
    }

    static void run(const MatrixView& matrix, int first, int last, const Inputs& inputs, float* out, size_t out_stride) {
        static constexpr Product kProduct = product();
        multiply(kProduct, matrix, first, last, inputs, out, out_stride);
    }

    static constexpr Gemm gemm() {
        using Storage = typename F::Storage;
        Gemm gemm{F::kName, F::kSpan, F::kPlaneCount, F::kSliceBytes, F::kScaleBytes, F::kStoredBytes, Activations::kBits,
                  Activations::kStripe, kStripeBytes<Activations>, nullptr, nullptr, unpack<Storage>, Activations::prepare, run};
        if constexpr (F::kFromFloats) gemm.pack = pack<Storage>;
        if constexpr (F::kStoredBytes > 0) gemm.repack = F::repack;
        return gemm;
    }
};
