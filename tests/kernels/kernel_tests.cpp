// Kernel tests that need no Python, for builds that Python cannot load: other processors and
// ThreadSanitizer. Its arguments name kernels that must be among those tested.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>
#include <string>
#include <thread>

#include "dispatch.h"
#include "trial.h"

using namespace draftline;

namespace {

int failures = 0;
std::mt19937 generator;

void expect(bool holds, const Kernels& kernels, const char* what, int detail = 0) {
    if (holds) return;
    std::printf("FAILED for %s: %s (%d)\n", kernels.name, what, detail);
    failures++;
}

Vector normal(size_t count) {
    Vector values(count);
    for (float& value : values) value = std::normal_distribution<float>()(generator);
    return values;
}

// Against sums in double precision, of the weights that the matrix says it holds.
void test_products(const Kernels& kernels, Format format, int outputs, int inputs) {
    constexpr double kWeightError[] = {0, 2e-3, 2e-2, 3e-2, 0.6, 3e-2};
    constexpr double kInputError[] = {1e-6, 1e-6, 1e-6, 2e-4, 3e-2, 3e-2};
    constexpr int kRows = 25;
    Arena arena;
    auto matrix = std::make_shared<Matrix>(arena, kernels, format, outputs, inputs);
    Vector weights = normal(outputs * inputs), held(inputs), rows = normal(kRows * inputs), bias = normal(outputs);
    matrix->fill(0, outputs, weights.data(), Format::f32);
    Projection projection({matrix, bias}, kernels, std::make_shared<Pool>(2));
    auto all = projection.apply(rows.data(), kRows);
    size_t stride = projection.out_stride();
    bool kept = true, right = true;
    for (int o = 0; o < outputs; o++) {
        kernels.unpack(matrix->view(), o, held.data(), inputs);
        for (int k = 0; k < inputs; k++) kept &= std::abs(held[k] - weights[o * inputs + k]) <= kWeightError[int(format)];
        for (int r = 0; r < kRows; r++) {
            double sum = bias[o];
            for (int k = 0; k < inputs; k++) sum += double(held[k]) * rows[r * inputs + k];
            right &= std::abs(all[r * stride + o] - sum) <= 1e-5 + 2 * kInputError[int(format)] * std::sqrt(inputs);
        }
    }
    expect(kept, kernels, "weights are stored faithfully", int(format));
    expect(right, kernels, "products are right", int(format));
    for (int count = 1; count < kRows; count++) {
        auto some = projection.apply(rows.data(), count);
        expect(std::equal(&some[0], &some[count * stride - 1], &all[0]), kernels, "rows are independent", count);
    }
}

// Sums are largest where a row is a multiple of an output's weights, and a pair's product where
// both are at the top of their range. An overflow of 16 bits would be a gross error.
void test_aligned_products(const Kernels& kernels, Format format) {
    constexpr int kCases = 2 * 9 * kBlock;
    Vector weights;
    for (float size : {1.f, -1.f})
        for (int count : {1, 2, 3, 4, 6, 8, 16, 24, 32})
            for (int first = 0; first < kBlock; first++)
                for (int k = 0; k < kBlock; k++) weights.push_back((k + first) % kBlock < count ? size : 0);
    // The small sizes have subnormal f16 scales, which round coarsely.
    for (float size : {1.f, 0.37f, 2.9e-4f, 1.1e-4f}) {
        Arena arena;
        auto matrix = std::make_shared<Matrix>(arena, kernels, format, kCases, kBlock);
        Vector scaled = weights, held(kBlock);
        for (float& weight : scaled) weight *= size;
        matrix->fill(0, kCases, scaled.data(), Format::f32);
        Projection projection({matrix, {}}, kernels, std::make_shared<Pool>(1));
        auto all = projection.apply(weights.data(), kCases);
        bool right = true;
        for (int o = 0; o < kCases; o++) {
            kernels.unpack(matrix->view(), o, held.data(), kBlock);
            for (int r = 0; r < kCases; r++) {
                float sum = std::inner_product(held.begin(), held.end(), &weights[r * kBlock], 0.f);
                right &= std::abs(all[r * projection.out_stride() + o] - sum) <= 0.02 * std::abs(sum);
            }
        }
        expect(right, kernels, "aligned products do not overflow", int(format));
    }
}

void test_passes(const Kernels& kernels, Format format) {
    constexpr int kTokens = 140;
    Model alone = trial_model(kernels, format, 1), crowded = trial_model(kernels, format, 5);
    std::vector<float> expected = trial_logits(alone, kTokens, 1, 0), found[3];
    std::vector<std::thread> callers;
    for (int i = 0; i < 3; i++)
        callers.emplace_back([&, i] { found[i] = trial_logits(crowded, kTokens, 1 + 30 * i, 2); });
    for (auto& caller : callers) caller.join();
    for (auto& each : found) expect(each == expected, kernels, "threads and pass sizes change nothing", int(format));
}

// Each row of a tree against its own path read as a chain.
void test_trees(const Kernels& kernels, Format format) {
    Model model = trial_model(kernels, format, 2);
    Rows tree{model.new_cache(), {}, {}, {}, nullptr};
    for (int row = 0; row < 80; row++) {
        tree.tokens.push_back(generator() % model.vocab_size());
        tree.parents.push_back(row < 58 ? row - 1 : row - 1 - generator() % 4);
        tree.wanted.push_back(row);
    }
    Outputs all = model.forward({tree}, {}, {});
    for (int row = 56; row < 80; row++) {
        Rows chain{model.new_cache(), {}, {}, {}, nullptr};
        for (int at = row; at >= 0; at = tree.parents[at]) {
            chain.parents.push_back(int(chain.tokens.size()) - 1);
            chain.tokens.insert(chain.tokens.begin(), tree.tokens[at]);
        }
        chain.wanted = {int(chain.tokens.size()) - 1};
        Outputs one = model.forward({chain}, {}, {});
        expect(std::equal(&one.logits[0], &one.logits[model.vocab_size()], &all.logits[row * all.logits_stride]),
               kernels, "a tree's row is as in a chain", row);
    }
}

void test_that_the_self_check_can_fail() {
    Kernels broken = kPortableKernels;
    broken.multiply = [](const MatrixView& matrix, int first, int last, const Inputs& inputs, float* out, size_t stride) {
        kPortableKernels.multiply(matrix, first, last, inputs, out, stride);
        if (matrix.format == Format::int8 && inputs.rows == 7) out[6 * stride + first * kBand] *= 1.001f;
    };
    expect(!agrees_with_portable(broken), broken, "a fault in one tile is caught");
    broken = kPortableKernels;
    broken.rotate = [](float* head, const float* cos, const float* sin, int pairs) {
        kPortableKernels.rotate(head, cos, sin, pairs - 1);
    };
    expect(!agrees_with_portable(broken), broken, "a fault in RoPE is caught");
}

}  // namespace

int main(int count, char** arguments) {
    std::vector<std::string> missing(arguments + 1, arguments + count);
    for (const Kernels* kernels : usable_kernels()) {
        std::printf("testing %s\n", kernels->name);
        missing.erase(std::remove(missing.begin(), missing.end(), kernels->name), missing.end());
        expect(agrees_with_portable(*kernels), *kernels, "it agrees with the portable kernels");
        for (Format format : kFormats) {
            for (auto [outputs, inputs] : {std::pair{1, 1}, {17, 31}, {33, 65}, {64, 96}, {70, 131}})
                test_products(*kernels, format, outputs, inputs);
            if (format >= Format::int8) test_aligned_products(*kernels, format);
            test_passes(*kernels, format);
            test_trees(*kernels, format);
        }
    }
    test_that_the_self_check_can_fail();
    for (const std::string& name : missing) std::printf("FAILED: %s was not tested\n", name.c_str());
    return failures || !missing.empty();
}
