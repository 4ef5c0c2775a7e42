// What the tiles that x86/ generates need, and how they are found.

struct alignas(64) TileConstants {
    uint32_t mask[kPanel] = {}, ones[kPanel] = {};
    uint8_t table[4 * kPanel] = {};
    uint32_t bias[kPanel] = {}, one[kPanel] = {}, middles[kPanel] = {};
    float sixteen[kPanel] = {};

    constexpr TileConstants(uint32_t word, const uint8_t* levels) {
        for (int i = 0; i < kPanel; i++)
            mask[i] = word, ones[i] = 0x10001, bias[i] = kBias, one[i] = 1, middles[i] = 0x800080, sixteen[i] = 16;
        for (int i = 0; levels && i < 4 * kPanel; i++) table[i] = levels[i % 16];
    }
};

template <uint32_t Mask, const uint8_t* Table> constexpr TileConstants kTileConstants(Mask, Table);

struct GeneratedTiles {
    const char* format;
    size_t stripe_bytes, span_bytes, header_bytes;
    int span_scales;
    Tiles tiles;
};

template <class Set> struct Generated {
    static constexpr bool kHalves = Set::kHalves;

    static constexpr GeneratedTiles named(const char* format) {
        int index = 0;
        while (__builtin_strcmp(Set::kFormats[index].format, format) != 0) index++;
        return Set::kFormats[index];
    }

    template <class F> static constexpr Tiles tiles() {
        constexpr GeneratedTiles kFound = named(F::kName);
        static_assert(kFound.stripe_bytes == kStripeBytes<typename F::Activations> &&
                      kFound.span_bytes == sizeof(typename F::Activations::Span) && kFound.header_bytes == F::kScaleBytes &&
                      kFound.span_scales == F::kSpanScales);
        static_assert(offsetof(Tile, scratch) == 128);
        return kFound.tiles;
    }
};
