// Quantises floats to a block format, for the least squared error that a short search finds.
// Each lane is an output, so every instruction set with FMA makes the same choices.

// The levels are integers in [kLowest, kHighest] here, and weight = scale * level + minimum.
template <class T>
struct Searched : T {
    using T::kBits, T::kGroup, T::kGroupBits, T::kMinimums, T::kSpan;
    using Group = const float (*)[kPanel];

    static constexpr bool kFromFloats = true;
    static constexpr int kLowest = kMinimums ? 0 : -T::kZero, kHighest = kLowest + (1 << kBits) - 1;

    struct Fit {
        Lanes scale, minimum, error = splat(__builtin_inff());

        INLINE void keep_if_better(const Fit& other) {
            scale = where_greater(error, other.error, other.scale, scale);
            minimum = where_greater(error, other.error, other.minimum, minimum);
            error = where_greater(error, other.error, other.error, error);
        }
    };

    static INLINE Lanes level_of(Lanes weight, Lanes inverse, Lanes shift) {
        return round(min(max(fma(weight, inverse, shift), splat(kLowest)), splat(kHighest)));
    }

    // The least squares line through the levels that `scale` and `minimum` give. Its error is less a
    // constant of the group.
    static INLINE Fit refit(Group weights, Lanes mean, Lanes scale, Lanes minimum) {
        Lanes inverse = inverse_or_zero(scale), shift = -minimum * inverse;
        Lanes sum = splat(0), squares = splat(0), products = splat(0);
        for (int k = 0; k < kGroup; k++) {
            Lanes weight = load(weights[k]), level = level_of(weight, inverse, shift);
            if constexpr (kMinimums) sum = sum + level;
            squares = fma(level, level, squares);
            products = fma(level, weight, products);
        }
        Lanes middle = sum / splat(kGroup), covariance = products - sum * mean;
        Lanes slope = covariance * inverse_or_zero(squares - sum * middle);
        return {slope, mean - slope * middle, -slope * covariance};
    }

    // Tries ranges a little wider and narrower than the weights', at either end.
    static Fit best_line(Group weights) {
        Lanes low = load(weights[0]), high = low, mean = splat(0);
        for (int k = 0; k < kGroup; k++) {
            low = min(low, load(weights[k]));
            high = max(high, load(weights[k]));
            if constexpr (kMinimums) mean = fma(load(weights[k]), splat(1.f / kGroup), mean);
        }
        Fit best{splat(0), mean};
        if constexpr (kMinimums) {
            constexpr float kClipped[] = {-0.2f, 0.1f, 0.4f, 0.7f};   // in levels
            for (float below : kClipped)
                for (float above : kClipped) {
                    Lanes scale = (high - low) / splat(kHighest + below + above);
                    best.keep_if_better(refit(weights, mean, scale, fma(scale, splat(below), low)));
                }
        } else {
            Lanes extreme = where_greater(high, -low, high, low);
            for (int step = -12; step < 4; step++)
                best.keep_if_better(refit(weights, mean, extreme / splat(kLowest - 0.2f * step), mean));
        }
        best.keep_if_better(refit(weights, mean, best.scale, best.minimum));
        return best;
    }

    static INLINE Lanes error_of(Group weights, Lanes scale, Lanes minimum) {
        Lanes inverse = inverse_or_zero(scale), shift = -minimum * inverse, error = splat(0);
        for (int k = 0; k < kGroup; k++) {
            Lanes weight = load(weights[k]), miss = fma(level_of(weight, inverse, shift), scale, minimum - weight);
            error = fma(miss, miss, error);
        }
        return error;
    }

    // The group's integers near its best line, given the span's scale and minimum.
    static Fit best_integers(Group weights, const Fit& line, Lanes scale, Lanes minimum) {
        auto near = [](Lanes value, Lanes unit, int step) {
            return round(min(max(value * inverse_or_zero(unit) + splat(step), splat(kLeastInteger)), splat(kMostInteger)));
        };
        Fit best{splat(0), splat(0)};
        for (int step = -1; step <= 1; step++) {
            Lanes scales = near(line.scale, scale, step);
            // A steeper line starts lower, so that its middle stays where it was.
            Lanes start = fma(line.scale - scales * scale, splat(kHighest / 2.f), line.minimum);
            for (int other = -kMinimums; other <= kMinimums; other++) {
                Lanes minimums = near(start, minimum, other);
                best.keep_if_better({scales, minimums, error_of(weights, scales * scale, minimums * minimum)});
            }
        }
        return best;
    }

    static void quantise(Group weights, Span (&spans)[kPanel]) {
        constexpr int kGroups = kSpan / kGroup;
        Fit lines[kGroups];
        Lanes scale = splat(0), minimum = splat(0);
        for (int group = 0; group < kGroups; group++) {
            const Fit& line = lines[group] = best_line(weights + group * kGroup);
            scale = where_greater(abs(line.scale), abs(scale), line.scale, scale);
            minimum = where_greater(abs(line.minimum), abs(minimum), line.minimum, minimum);
        }
        uint16_t scales[kPanel], minimums[kPanel];
        scale = store_scales(scales, scale / splat(kMostInteger), weights, kSpan);
        minimum = store_scales(minimums, minimum / splat(kMostInteger), weights, 0);
        for (int lane = 0; lane < kPanel; lane++) spans[lane].scale = scales[lane], spans[lane].minimum = minimums[lane];

        for (int group = 0; group < kGroups; group++) {
            Fit integers{splat(1), splat(1)};
            if constexpr (kGroupBits > 0) integers = best_integers(weights + group * kGroup, lines[group], scale, minimum);
            Lanes inverse = inverse_or_zero(integers.scale * scale), shift = -(integers.minimum * minimum) * inverse;
            for (int k = group * kGroup; k < (group + 1) * kGroup; k++)
                set_levels(spans, k, level_of(load(weights[k]), inverse, shift) - splat(kLowest));
            for (int lane = 0; lane < kPanel; lane++) {
                spans[lane].group_scales[group] = int8_t(lane_of(integers.scale, lane));
                spans[lane].group_minimums[group] = int8_t(lane_of(integers.minimum, lane));
            }
        }
    }

private:
    static constexpr int kMostInteger = kGroupBits == 0 ? 1 : (1 << (kGroupBits - !kMinimums)) - 1;
    static constexpr int kLeastInteger = kMinimums ? 0 : -kMostInteger;
};
