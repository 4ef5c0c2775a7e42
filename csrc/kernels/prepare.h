// Turns a row into what `multiply` reads.

// Zero, or NaN if the row is not finite. Added to a scale, it keeps rounding from hiding that.
float taint_of(const float* row, int width) {
    Lanes taint = splat(0);
    for (int i = 0; i < width; i += kPanel) taint = taint + load_first(row + i, width - i) * splat(0);
    return sum_of(taint);
}

// For int8 weights: int16 values with one scale for the row, stored after them.
void prepare_int8(const float* row, int width, int padded, uint8_t* out) {
    Lanes largest = splat(0);
    for (int i = 0; i < width; i += kPanel) largest = max(largest, abs(load_first(row + i, width - i)));
    float scale = max_of(largest) / 32767;
    Lanes inverse = splat(scale > 0 ? 1 / scale : 0);
    auto* values = reinterpret_cast<int16_t*>(out);
    for (int i = 0; i < padded; i += kPanel) {
        int32_t whole[kPanel];
        store_rounded(whole, load_first(row + i, width - i) * inverse, -32767, 32767);
        for (int j = 0; j < kPanel; j++) values[i + j] = int16_t(whole[j]);
    }
    write(values + padded, scale + taint_of(row, width));
}

constexpr int kLargestStep = 32767;
// A row's largest input, in units of its scale. A half of 16 such inputs then needs a step of
// 4 * 44 / kLongestHalf of the largest, and nothing needs more.
constexpr float kLargestInput = 44.0f * kLargestStep;

// The least step for w8a8 weights. Besides a half's length, it bounds the sum of each pair of
// inputs, since AVX2 saturates where 255 times that leaves 16 bits.
INLINE float least_w8a8_step(Lanes low, Lanes high) {
    float values[kBlock], pairs[kPanel], squares[kPanel];
    store(values, low);
    store(values + kPanel, high);
    for (int i = 0; i < kPanel; i++) {
        float first = values[2 * i], second = values[2 * i + 1];
        pairs[i] = first + second;
        squares[i] = first * first + second * second;
    }
    UNROLL for (int half = kPanel / 2; half > 1; half /= 2)
        UNROLL for (int i = 0; i < half; i++) squares[i] += squares[i + half];
    float for_length = __builtin_sqrtf(squares[0] > squares[1] ? squares[0] : squares[1]) / kLongestHalf;
    float for_size = max_of(max(abs(load(pairs)), max(abs(low), abs(high)))) / 127;
    return for_length > for_size ? for_length : for_size;
}

template <Format F>
INLINE void round_block(Lanes low, Lanes high, InputBlock& block) {
    float least = F == Format::w8a8 ? least_w8a8_step(low, high) : max_of(max(abs(low), abs(high))) / 127;
    int step = least < kLargestStep ? int(least) + 1 : kLargestStep;   // `least` may be NaN
    Lanes inverse = splat(1 / float(step));
    int32_t whole[kBlock], sums[4] = {};
    store_rounded(whole, low * inverse, -127, 127);
    store_rounded(whole + kPanel, high * inverse, -127, 127);
    for (int j = 0; j < kBlock; j++) block.values[j] = int8_t(whole[j]);
    for (int j = 0; j < kBlock; j += 4)
        for (int k = 0; k < 4; k++) sums[k] += whole[j + k];
    block.step = float(step);
    block.offset = 0;
    for (int half = 0; half < 2; half++) {
        int offset = (F == Format::w8a8 ? -128 : -8) * (sums[2 * half] + sums[2 * half + 1]);
        block.offset += offset;
        block.half_steps[half] = int16_t(step);
        block.half_offsets[half] = int16_t(offset);
    }
}

// For int4 and w8a8 weights: int8 values with a step for each block, and then the row's scale.
template <Format F>
void prepare_bytes(const float* row, int width, int padded, uint8_t* out) {
    Lanes largest = splat(1e-30f);   // so that the scale has an inverse
    for (int i = 0; i < width; i += kPanel) largest = max(abs(load_first(row + i, width - i)), largest);
    float scale = max_of(largest) / kLargestInput;
    Lanes inverse = splat(1 / scale);
    auto* block = reinterpret_cast<InputBlock*>(out);
    for (int i = 0; i < padded; i += kBlock)
        round_block<F>(load_first(row + i, width - i) * inverse,
                       load_first(row + i + kPanel, width - i - kPanel) * inverse, *block++);
    write(block, scale + taint_of(row, width));
}

void prepare(const MatrixView& matrix, const float* row, int width, uint8_t* out) {
    if (matrix.format == Format::int8) return prepare_int8(row, width, matrix.inputs, out);
    if (matrix.format == Format::w8a8) return prepare_bytes<Format::w8a8>(row, width, matrix.inputs, out);
    if (matrix.format == Format::int4) return prepare_bytes<Format::int4>(row, width, matrix.inputs, out);
    for (int i = 0; i < matrix.inputs; i += kPanel)
        store(reinterpret_cast<float*>(out) + i, load_first(row + i, width - i));
}
