// Floats on the compiler's 128-bit vectors, for the portable kernels and for NEON.

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

INLINE Floats splat_part(float value) { return Floats{value, value, value, value}; }

INLINE Ints select(Ints mask, Ints yes, Ints no) { return (mask & yes) | (~mask & no); }
INLINE Floats max_part(Floats a, Floats b) { return Floats(select(a > b, Ints(a), Ints(b))); }
INLINE Floats min_part(Floats a, Floats b) { return Floats(select(a < b, Ints(a), Ints(b))); }

INLINE void zip(Floats a, Floats b, Floats& low, Floats& high) {
    low = Floats{a[0], b[0], a[1], b[1]};
    high = Floats{a[2], b[2], a[3], b[3]};
}

using Words = uint32_t __attribute__((vector_size(16)));

INLINE Floats load_bf16_part(const uint16_t* tile, int part) {
    Words both = read<Words>(tile + part % 2 * 8);
    return Floats(part < 2 ? both << 16 : both & 0xffff0000u);
}

#if defined(__aarch64__)

INLINE Floats fma_part(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

INLINE Ints look_up(const uint8_t* table, Ints bytes) { return Ints(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(bytes))); }

INLINE Floats load_f16_part(const uint16_t* from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }

INLINE void store_f16_part(uint16_t* to, Floats value) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(value))); }

#else

using F16s = uint16_t __attribute__((vector_size(8)));

INLINE Floats fma_part(Floats a, Floats b, Floats c) { return a * b + c; }

INLINE Ints look_up(const uint8_t* table, Ints bytes) {
    uint8_t entries[sizeof bytes];
    write(entries, bytes);
    for (uint8_t& entry : entries) entry = table[entry];
    return read<Ints>(entries);
}

// f16 has an exponent bias of 15 to f32's 127, and 13 fewer bits of mantissa.
constexpr int32_t kRebias = (127 - 15) << 23;
constexpr int32_t kSign = INT32_MIN;

INLINE Floats load_f16_part(const uint16_t* from) {
    Ints half = __builtin_convertvector(read<F16s>(from), Ints);
    Ints size = half & 0x7fff;
    Ints normal = ((size << 13) + kRebias) | ((size >= 0x7c00) & 0x7f800000);
    Ints subnormal = Ints(__builtin_convertvector(size, Floats) * 0x1p-24f);
    return Floats(select(size < 0x400, subnormal, normal) | ((half > 0x7fff) & kSign));
}

// Rounds to nearest even. `value` is NaN or within f16's range.
INLINE void store_f16_part(uint16_t* to, Floats value) {
    Ints size = Ints(value) & ~kSign;
    Ints normal = (size - kRebias + 0xfff + ((size >> 13) & 1)) >> 13;
    // The last place of 0.5 is 2^-24, the step between subnormals, so this addition rounds.
    Ints subnormal = Ints(Floats(size) + 0.5f) - Ints(splat_part(0.5f));
    Ints half = select(Floats(size) < 0x1p-14f, subnormal, normal);
    half = select(size > 0x7f800000, Ints{} + 0x7e00, half) | ((Ints(value) < 0) & 0x8000);
    write(to, __builtin_convertvector(half, F16s));
}

#endif

// Signed 16-bit numbers, multiplied and added in pairs.
INLINE Words pair_products(Words first, Words second) {
#if defined(__aarch64__)
    int16x8_t a = int16x8_t(first), b = int16x8_t(second);
    return Words(vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)));
#elif defined(__SSE2__)
    return Words(_mm_madd_epi16(__m128i(first), __m128i(second)));
#else
    return Words((Ints(first << 16) >> 16) * (Ints(second << 16) >> 16)) + Words((Ints(first) >> 16) * (Ints(second) >> 16));
#endif
}

INLINE Floats accumulate_part(Floats a, Floats b, Floats sum) { return fma_part(a, b, sum); }
