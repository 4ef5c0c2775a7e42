// Operations on one token's vector at a time.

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
        Lanes value = load_first(gate + i, left), gate_input = value;
        if (activation == Activation::gelu_tanh)
            gate_input = value * fma(value * value, splat(0.0713548163f), splat(1.59576912f));
        store_first(gate + i, left, value / (splat(1) + exp(-gate_input)) * load_first(up + i, left));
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
