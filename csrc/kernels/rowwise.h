// Operations on one row at a time.

void add(float* sum, const float* term, int width) {
    for (int i = 0; i < width; i += kPanel) {
        int left = width - i;
        store_first(sum + i, left, load_first(sum + i, left) + load_first(term + i, left));
    }
}

void rms_norm(const float* row, const float* weight, float epsilon, float* out, int width) {
    Lanes squares = splat(0);
    for (int i = 0; i < width; i += kPanel) {
        Lanes value = load_first(row + i, width - i);
        squares = fma(value, value, squares);
    }
    Lanes scale = splat(1 / __builtin_sqrtf(sum_of(squares) / float(width) + epsilon));
    for (int i = 0; i < width; i += kPanel) {
        int left = width - i;
        store_first(out + i, left, load_first(row + i, left) * scale * load_first(weight + i, left));
    }
}

void scale(float* row, float factor, int width) {
    for (int i = 0; i < width; i += kPanel)
        store_first(row + i, width - i, load_first(row + i, width - i) * splat(factor));
}

// Both are x times a sigmoid: of x for SiLU, and of twice what goes into the tanh for GELU.
void activate(Activation activation, float* gate, const float* up, int width) {
    for (int i = 0; i < width; i += kPanel) {
        int left = width - i;
        Lanes value = load_first(gate + i, left), opening = value;
        if (activation == Activation::gelu_tanh)
            opening = value * fma(value * value, splat(0.0713548163f), splat(1.59576912f));
        store_first(gate + i, left, value / (splat(1) + exp(-opening)) * load_first(up + i, left));
    }
}

void rotate(float* head, const float* cos, const float* sin, int pairs) {
    for (int i = 0; i < pairs; i += kPanel) {
        int left = pairs - i;
        Lanes x = load_first(head + i, left), y = load_first(head + pairs + i, left);
        Lanes c = load_first(cos + i, left), s = load_first(sin + i, left);
        store_first(head + i, left, x * c - y * s);
        store_first(head + pairs + i, left, y * c + x * s);
    }
}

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

// For int4 weights: int8 values with a scale for each block.
void prepare_int4(const float* row, int width, int padded, uint8_t* out) {
    auto* block = reinterpret_cast<Int4Input*>(out);
    for (int i = 0; i < padded; i += kBlock, block++) {
        Lanes low = load_first(row + i, width - i);
        Lanes high = load_first(row + i + kPanel, width - i - kPanel);
        float scale = max_of(max(abs(low), abs(high))) / 127;
        Lanes inverse = splat(scale > 0 ? 1 / scale : 0);
        int32_t whole[kBlock], sums[4] = {};
        store_rounded(whole, low * inverse, -127, 127);
        store_rounded(whole + kPanel, high * inverse, -127, 127);
        for (int j = 0; j < kBlock; j++) block->values[j] = int8_t(whole[j]);
        for (int j = 0; j < kBlock; j += 4)
            for (int k = 0; k < 4; k++) sums[k] += whole[j + k];
        block->scale = scale;
        block->offsets[0] = int16_t(-8 * (sums[0] + sums[1]));
        block->offsets[1] = int16_t(-8 * (sums[2] + sums[3]));
    }
    block[-1].scale += taint_of(row, width);
}

void prepare(const MatrixView& matrix, const float* row, int width, uint8_t* out) {
    if (matrix.format == Format::int8) return prepare_int8(row, width, matrix.inputs, out);
    if (matrix.format == Format::int4) return prepare_int4(row, width, matrix.inputs, out);
    for (int i = 0; i < matrix.inputs; i += kPanel)
        store(reinterpret_cast<float*>(out) + i, load_first(row + i, width - i));
}
