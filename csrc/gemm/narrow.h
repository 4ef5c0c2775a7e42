// The byte products of x86-64 without VNNI. The including file defines byte_products (vpmaddubsw)
// and pair_products (vpmaddwd).

constexpr bool kNarrowSums = true;

INLINE Bits add_halves(Bits sum, Bits term) { return pin(Bits(Halves(sum) + Halves(term))); }

// With `pin`, GCC 12 would copy each of these sums.
INLINE Bits add_words(Bits sum, Bits term) {
    asm("vpaddd %1, %0, %0" : "+v"(sum) : "v"(term));
    return sum;
}

// A group's products, summed in 16 bits for each half: two instructions for 32 of them. A half ends
// in range once its offset is counted, however it wraps on the way; see Bound. A wide sum, in 32
// bits, takes a third instruction.
template <int Zero, bool Wide>
struct ByteDot;

template <int Zero>
struct ByteDot<Zero, false> {
    using Weights = Quads;
    using Step = int32_t;
    Quads halves;

    static INLINE Step step_of(float step) { return halves_of(int(step), int(step)); }
    static INLINE int32_t start_of(int first, int second) { return halves_of(-Zero * first, -Zero * second); }
    static INLINE Weights load(const Quads& quads) { return quads; }
    INLINE void start(int32_t word) { FOR_PARTS halves.parts[part] = splat_word(Zero ? word : 0); }
    INLINE void add(const Weights& weights, const int8_t* quad) {
        Bits input = splat_word(read<int32_t>(quad));
        FOR_PARTS halves.parts[part] = add_halves(halves.parts[part], byte_products(weights.parts[part], input));
    }
    // The instruction that adds the halves multiplies by the step for nothing.
    INLINE Lanes total(Step step) const {
        LANEWISE(__builtin_convertvector(Ints(pair_products(halves.parts[part], splat_word(step))), Floats));
    }
};

template <int Zero>
struct ByteDot<Zero, true> : BiasedSum<Zero> {
    using Weights = Quads;
    using BiasedSum<Zero>::sum;

    static INLINE Weights load(Quads quads) {
        FOR_PARTS quads.parts[part] = pin(quads.parts[part]);
        return quads;
    }
    INLINE void add(const Weights& weights, const int8_t* quad) {
        Bits input = splat_word(read<int32_t>(quad));
        FOR_PARTS
            sum.parts[part] = add_words(sum.parts[part], pair_products(byte_products(weights.parts[part], input), splat_word(halves_of(1, 1))));
    }
    // Both are pairs of 16-bit numbers.
    INLINE void add_pairs(const Quads& first, const Quads& second) {
        FOR_PARTS sum.parts[part] = add_words(sum.parts[part], pair_products(first.parts[part], second.parts[part]));
    }
};
