// GGUF's K-quants. A span of activations has one step, as in llama.cpp, so its 256 products are summed
// in integers, group scales and all, and become floats once.

template <class T, bool Halves> struct SpanFormat : GgufStorage<T, Halves> {
    using Storage = GgufStorage<T, Halves>;
    using Storage::kPairs;
    using Activations = SpanActivations<T::kGroup, T::kZero, Storage::kDecodes ? 2 * T::kZero : Storage::kHighest, Halves>;

    // Each run's scale, as 16-bit numbers, and the span's. Then any pairs of minimums, and their scale.
    static constexpr int kScaleAt = Halves ? kPairs : 2 * kPairs, kSpanScales = kScaleAt + 1 + T::kMinimums * (kPairs + 1);

    static INLINE void unpack_header(const uint8_t* header, Quads* out) {
        UNROLL for (int pair = 0; pair < kPairs; pair++) FOR_PARTS {
            Bits both = Storage::group_pair(header, pair, part);
            out[pair].parts[part] = Halves ? both : both & 0xffff;
            if constexpr (!Halves) out[kPairs + pair].parts[part] = both >> 16;
            if constexpr (T::kMinimums) out[kScaleAt + 1 + pair].parts[part] = Storage::group_pair(header, kPairs + pair, part);
        }
        store(out + kScaleAt, T::load_scale(header));
        if constexpr (T::kMinimums) store(out + kSpanScales - 1, Storage::load_minimum(header));
    }
};
