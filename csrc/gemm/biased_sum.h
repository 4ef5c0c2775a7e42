// A 32-bit sum of byte products that starts from the bits of the float 1.5 * 2^23. While it stays
// within 2^22 it is also that float plus the sum. One FMA then does the work of a conversion and a
// multiply, and rounds as they do, if the step has at most 22 significant bits.
template <int Zero>
struct BiasedSum {
    struct Step { float size, bias; };
    Quads sum;

    static INLINE Step step_of(float step) { return {step, -kRounder * step}; }
    static INLINE int32_t start_of(int first, int second) { return 0x4b400000 - Zero * (first + second); }
    INLINE void start(int32_t word) { sum = splat_quads(word); }
    INLINE Lanes total(const Step& step) const {
        LANEWISE(fma_part(Floats(sum.parts[part]), splat_part(step.size), splat_part(step.bias)));
    }
};
