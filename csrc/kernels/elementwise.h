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
    for (int i = 0; i < width; i += kPanel) store_first(row + i, width - i, load_first(row + i, width - i) * splat(factor));
}

void multiply_add(float* sum, const float* first, const float* second, int width) {
    for (int i = 0; i < width; i += kPanel) {
        int left = width - i;
        store_first(sum + i, left, fma(load_first(first + i, left), load_first(second + i, left), load_first(sum + i, left)));
    }
}

// SiLU and GELU are x times a sigmoid: of x, and of twice what goes into the tanh.
void activate(Activation activation, float* gate, const float* up, int width) {
    for (int i = 0; i < width; i += kPanel) {
        int left = width - i;
        Lanes value = load_first(gate + i, left), gate_input = value;
        if (activation == Activation::gelu_tanh)
            gate_input = value * fma(value * value, splat(0.0713548163f), splat(1.59576912f));
        value = (activation == Activation::sigmoid ? splat(1) : value) / (splat(1) + exp(-gate_input));
        store_first(gate + i, left, up ? value * load_first(up + i, left) : value);
    }
}

void clamped_swiglu(float* gate, const float* up, float alpha, float limit, int width) {
    for (int i = 0; i < width; i += kPanel) {
        int left = width - i;
        Lanes value = min(splat(limit), load_first(gate + i, left));
        Lanes factor = clamp(load_first(up + i, left), -limit, limit) + splat(1);
        store_first(gate + i, left, value / (splat(1) + exp(value * splat(-alpha))) * factor);
    }
}

void soft_cap(float* row, float cap, int width) {
    for (int i = 0; i < width; i += kPanel) {
        Lanes growth = exp(load_first(row + i, width - i) * splat(2 / cap));
        store_first(row + i, width - i, (growth - splat(1)) / (growth + splat(1)) * splat(cap));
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
