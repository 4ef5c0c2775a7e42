// Quantises a panel's rotated span. Each lane is an output, so every instruction set with FMA makes
// the same choices.
//
//   weight = scale * (multiplier * level + offset - 128)
//
// Each block has its own multiplier and offset, and their result stays within a byte.

using SpanWeights = Lanes[kRotatedSpan];

struct BlockLine {
    Lanes multiplier, offset;

    // `weight` is in units of the scale, plus 128.
    INLINE Lanes level_of(Lanes weight, Lanes inverse, int highest) const {
        return round_within((weight - offset) * inverse, 0, float(highest));
    }
};

struct SpanFit {
    Lanes scale;  // as f16 holds it
    BlockLine lines[kRotatedSpan / kBlock];
};

// Rounding to f16 takes off up to 2^-11 of a normal number, and 2^-25 from a subnormal one.
INLINE Lanes scale_of_at_least(Lanes least, const SpanWeights& weights) {
    return stored_scale(fma(least, splat(1 + 0x1p-10f), splat(0x1p-25f)), weights, kRotatedSpan);
}

// 8-bit levels need no line, and keep to kLongestHalf.
inline SpanFit fit_bytes(const SpanWeights& weights) {
    Lanes longest = splat(0);
    for (int first = 0; first < kRotatedSpan; first += kBlock) {
        Lanes squares[2] = {splat(0), splat(0)};
        UNROLL for (int k = 0; k < kBlock; k++) squares[k / 2 % 2] =
            fma(weights[first + k], weights[first + k], squares[k / 2 % 2]);
        longest = max(longest, max(squares[0], squares[1]));
    }
    float lengths[kPanel];
    store(lengths, longest);
    for (float& length : lengths) length = __builtin_sqrtf(length);
    SpanFit fit{
        scale_of_at_least(max(largest_of(weights, kRotatedSpan) / splat(127), load(lengths) / splat(kLongestHalf)), weights), {}};
    for (BlockLine& line : fit.lines) line = {splat(1), splat(0)};
    return fit;
}

// Tries multipliers and offsets near those that span the block. Each offset then moves by the mean
// error of its levels. Returns the least squared error.
inline Lanes fit_block(const Lanes (&weights)[kBlock], int highest, BlockLine& best) {
    Lanes low = weights[0], high = low, least = splat(__builtin_inff());
    for (const Lanes& weight : weights) low = min(low, weight), high = max(high, weight);
    Lanes steps = splat(float(highest)), spanning = round((high - low) / splat(highest + 0.4f));
    best = {splat(1), splat(0)};
    UNROLL_BY(1) for (int change = -1; change <= 1; change++) {
        Lanes multiplier = min(max(spanning + splat(float(change)), splat(1)), splat(float(lesser(255 / highest, 15))));
        Lanes inverse = splat(1) / multiplier, room = splat(255) - multiplier * steps;
        Lanes centred = (low + high - multiplier * steps) * splat(0.5f);
        auto whole = [&](Lanes offset) { return round(min(max(offset, splat(0)), room)); };
        UNROLL_BY(1) for (int shift = -2; shift <= 2; shift++) {
            BlockLine line{multiplier, whole(fma(multiplier, splat(0.22f * shift), centred))};
            Lanes sum = splat(0), squares = splat(0);
            UNROLL_BY(2) for (const Lanes& weight : weights) {
                Lanes miss = fma(line.level_of(weight, inverse, highest), -multiplier, weight - line.offset);
                sum = sum + miss;
                squares = fma(miss, miss, squares);
            }
            Lanes offset = whole(fma(sum, splat(1.f / kBlock), line.offset)), move = offset - line.offset;
            Lanes error = fma(move, fma(move, splat(kBlock), sum * splat(-2)), squares);
            best = {where_greater(least, error, multiplier, best.multiplier), where_greater(least, error, offset, best.offset)};
            least = min(error, least);
        }
    }
    return least;
}

// The multipliers are coarse, so it tries several scales, and most where they are coarsest.
NOINLINE SpanFit fit_levels(const SpanWeights& weights, int highest) {
    constexpr float kLargestInUnits[] = {131, 126, 121, 136, 116};
    Lanes largest = largest_of(weights, kRotatedSpan), least = splat(0);
    SpanFit best;
    for (int turn = 0; turn < (highest < 63 ? 3 : 5); turn++) {
        SpanFit fit{scale_of_at_least(largest / splat(kLargestInUnits[turn]), weights), {}};
        Lanes inverse = inverse_or_zero(fit.scale), error = splat(0), block[kBlock];
        for (int b = 0; b < kRotatedSpan / kBlock; b++) {
            for (int k = 0; k < kBlock; k++) block[k] = fma(weights[b * kBlock + k], inverse, splat(128));
            error = error + fit_block(block, highest, fit.lines[b]);
        }
        error = error * fit.scale * fit.scale;
        if (turn == 0) best = fit, least = error;
        auto better = [&](Lanes found, Lanes& kept) { kept = where_greater(least, error, found, kept); };
        better(fit.scale, best.scale);
        for (int b = 0; b < kRotatedSpan / kBlock; b++) {
            better(fit.lines[b].multiplier, best.lines[b].multiplier);
            better(fit.lines[b].offset, best.lines[b].offset);
        }
        least = min(error, least);
    }
    return best;
}
