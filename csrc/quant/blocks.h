// GGUF's types whose sums become floats after each block: those with a float scale for each 32 weights,
// and IQ4_XS, whose sums are too large to be scaled as 16-bit numbers.

template <class T, bool Halves> struct BlockFormat : GgufStorage<T, false> {
    using Storage = GgufStorage<T, false>;
    using Activations = BlockActivations<T::kZero, Halves && !Storage::kHasByteLevels>;

    // For each block: its scale, and with minimums the weight at the level kZero.
    static constexpr int kScaleAt = 0, kSpanScales = 1 + T::kMinimums;

    static INLINE void unpack_header(const uint8_t* header, Quads* out) {
        Lanes scale = T::load_scale(header), minimum = Storage::load_minimum(header);
        if constexpr (Storage::kGroups == 1) store(out, scale);
        else
            UNROLL for (int group = 0; group < Storage::kGroups; group++)
                store(out + group, scale * Storage::group_integer(header, group, false));
        if constexpr (T::kMinimums) store(out + 1, T::kZero ? fma(scale, splat(T::kZero), minimum) : minimum);
    }
};
