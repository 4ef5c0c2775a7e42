// Kernel tests that need no Python, for builds that Python cannot load: other processors and
// ThreadSanitizer. Its arguments name kernels that must be among those tested.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <map>
#include <numeric>
#include <random>
#include <string>
#include <thread>

#include "kernels/dispatch.h"
#include "runtime/self_check.h"
#include "runtime_tests.h"
#if defined(DRAFTLINE_X86)
#include "vnni_emulation.h"
#endif

using namespace draftline;

namespace {

// A Linear that runs by itself, outside any model.
class Projection {
public:
    Projection(Linear linear, const Kernels& kernels, std::shared_ptr<Pool> pool)
        : linear_(std::move(linear)), kernels_(kernels), pool_(std::move(pool)) {}

    const Linear& linear() const { return linear_; }

    // From [count][inputs] to [count][padded_outputs].
    std::unique_ptr<float[]> apply(const float* rows, size_t count) {
        std::unique_ptr<float[]> out(new float[count * linear_.padded_outputs()]);
        auto lock = pool_->acquire();
        linear_.apply(kernels_, *pool_, prepared_, rows, int(count), out.get());
        return out;
    }

private:
    Linear linear_;
    const Kernels& kernels_;
    std::shared_ptr<Pool> pool_;
    Scratch<uint8_t> prepared_;
};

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

// `inputs` is rounded up to what a GGUF type can hold.
int fitted(const Gemm& gemm, int inputs) { return gemm.pack ? inputs : int(round_up(inputs, gemm.span)); }

std::shared_ptr<Matrix> matrix_of(const Gemm& gemm, int outputs, int inputs, const Vector& weights) {
    if (!gemm.pack) return sample_blocks(gemm, outputs, inputs);
    Arena arena(0);
    auto matrix = std::make_shared<Matrix>(arena, gemm, outputs, inputs);
    matrix->fill(0, outputs, weights.data(), Dtype::f32);
    return matrix;
}

// Against sums in double precision, of the weights that the matrix says it holds.
void test_products(const Kernels& kernels, int format, int outputs, int inputs) {
    const std::map<std::string, double> kWeightErrors{
        {"f32", 0},
        {"f16", 2e-3},
        {"bf16", 2e-2},
        {"Q8_0", 3e-2},
        // Rotated back, errors are normal and have no bound. These are six deviations.
        {"w8a8", 0.054},
        {"w6a8", 0.12},
        {"w5a8", 0.23},
        {"w4a8", 0.43}};
    const std::map<int, double> kInputErrors{{32, 1e-6}, {8, 3e-2}};
    const Gemm& gemm = kernels.gemms[format];
    double weight_error = gemm.pack ? kWeightErrors.at(gemm.format) : INFINITY;
    double input_error = kInputErrors.at(gemm.activation_bits);
    constexpr int kRows = 101;  // more than share one expansion
    inputs = fitted(gemm, inputs);
    Vector weights = normal(outputs * inputs), held(inputs), rows = normal(kRows * inputs), bias = normal(outputs);
    auto matrix = matrix_of(gemm, outputs, inputs, weights);
    Projection projection({{matrix}, bias}, kernels, std::make_shared<Pool>(2));
    auto all = projection.apply(rows.data(), kRows);
    size_t stride = projection.linear().padded_outputs();
    bool kept = true, right = true;
    for (int o = 0; o < outputs; o++) {
        matrix->read(o, held.data());
        for (int k = 0; k < inputs; k++) kept &= std::abs(held[k] - weights[o * inputs + k]) <= weight_error;
        for (int r = 0; r < kRows; r++) {
            double sum = bias[o];
            for (int k = 0; k < inputs; k++) sum += double(held[k]) * rows[r * inputs + k];
            right &= std::abs(all[r * stride + o] - sum) <= 1e-5 + 2 * input_error * std::sqrt(inputs);
        }
    }
    expect(kept, kernels, "weights are stored faithfully", format);
    expect(right, kernels, "products are right", format);
    for (int count = 1; count < kRows; count += count < kManyRows + kTileRows ? 1 : 30) {
        auto some = projection.apply(rows.data(), count);
        expect(std::equal(&some[0], &some[count * stride - 1], &all[0]), kernels, "rows are independent", count);
    }
}

// Sums are largest where a row is a multiple of an output's weights, and a pair's product where
// both are at the top of their range. An overflow of 16 bits would be a gross error.
void test_aligned_products(const Kernels& kernels, int format) {
    constexpr int kCases = 2 * 9 * kBlock;
    const int inputs = kernels.gemms[format].span;
    Vector weights;
    for (float size : {1.f, -1.f})
        for (int count : {1, 2, 3, 4, 6, 8, 16, 24, 32})
            for (int first = 0; first < kBlock; first++)
                for (int k = 0; k < inputs; k++) weights.push_back((k + first) % kBlock < count ? size : 0);
    Vector lengths;
    for (auto row = weights.begin(); row != weights.end(); row += inputs)
        lengths.push_back(std::sqrt(std::inner_product(row, row + inputs, row, 0.f)));
    // The small sizes have subnormal f16 scales, which round coarsely.
    for (float size : {1.f, 0.37f, 2.9e-4f, 1.1e-4f}) {
        Vector scaled = weights, held(inputs);
        for (float& weight : scaled) weight *= size;
        auto matrix = matrix_of(kernels.gemms[format], kCases, inputs, scaled);
        Projection projection({{matrix}, {}}, kernels, std::make_shared<Pool>(1));
        auto all = projection.apply(weights.data(), kCases);
        bool right = true;
        for (int o = 0; o < kCases; o++) {
            matrix->read(o, held.data());
            for (int r = 0; r < kCases; r++) {
                float sum = std::inner_product(held.begin(), held.end(), &weights[r * inputs], 0.f);
                // A rotation spreads an error over the span. An overflow would be a quarter of the lengths' product.
                float allowed = inputs == kBlock ? std::abs(sum) : size * lengths[o] * lengths[r];
                right &= std::abs(all[r * projection.linear().padded_outputs() + o] - sum) <= 0.02 * allowed + 1e-4 * size;
            }
        }
        expect(right, kernels, "aligned products do not overflow", format);
    }
}

// A segment of each format, most of which end inside a band, against each one alone.
void test_mixed_formats(const Kernels& kernels) {
    constexpr int kInputs = kLongestSpan, kRows = 9;
    auto pool = std::make_shared<Pool>(3);
    std::vector<std::shared_ptr<Matrix>> segments;
    for (int format = 0; format < kernels.formats; format++) {
        int outputs = 32 + 23 * format;
        segments.push_back(matrix_of(kernels.gemms[format], outputs, kInputs, normal(outputs * kInputs)));
    }
    Vector rows = normal(kRows * kInputs);
    Projection fused({segments, {}}, kernels, pool);
    auto all = fused.apply(rows.data(), kRows);
    int first = 0;
    for (const auto& segment : segments) {
        Projection alone({{segment}, {}}, kernels, pool);
        auto expected = alone.apply(rows.data(), kRows);
        for (int r = 0; r < kRows; r++) {
            const float* found = &all[r * fused.linear().padded_outputs() + first];
            expect(std::equal(found, found + segment->outputs(), &expected[r * alone.linear().padded_outputs()]), kernels,
                   "a segment gives what it does alone", first);
        }
        first += segment->outputs();
    }
}

void test_passes(const Kernels& kernels, int format) {
    constexpr int kTokens = 140;
    Model alone = sample_model(kernels, format, 1), crowded = sample_model(kernels, format, 5);
    std::vector<float> expected = sample_logits(alone, kTokens, 1, 0), found[3];
    std::vector<std::thread> callers;
    for (int i = 0; i < 3; i++) callers.emplace_back([&, i] { found[i] = sample_logits(crowded, kTokens, 1 + 30 * i, 2); });
    for (auto& caller : callers) caller.join();
    for (auto& logits : found) expect(logits == expected, kernels, "threads and pass sizes change nothing", format);
}

// Each token of a tree against its own path as a chain.
void test_trees(const Kernels& kernels, int format) {
    Model model = sample_model(kernels, format, 2);
    SequenceInput tree{model.new_cache(), {}, {}, {}};
    for (int row = 0; row < 80; row++) {
        tree.tokens.push_back(generator() % model.vocab_size());
        tree.parents.push_back(row < 58 ? row - 1 : row - 1 - generator() % 4);
        tree.logits_indices.push_back(row);
    }
    Outputs all = model.forward({tree}, {}, {});
    for (int row = 56; row < 80; row++) {
        SequenceInput chain{model.new_cache(), {}, {}, {}};
        for (int at = row; at >= 0; at = tree.parents[at]) {
            chain.parents.push_back(int(chain.tokens.size()) - 1);
            chain.tokens.insert(chain.tokens.begin(), tree.tokens[at]);
        }
        chain.logits_indices = {int(chain.tokens.size()) - 1};
        Outputs one = model.forward({chain}, {}, {});
        expect(std::equal(&one.logits[0], &one.logits[model.vocab_size()], &all.logits[row * all.logits_stride]), kernels,
               "a tree's token is as in a chain", row);
    }
}

// Each instruction set of x86-64 gives the bits of AVX2, in every shape of tile.
[[maybe_unused]] void test_the_same_bits(const Kernels& kernels, const Kernels& reference, int format) {
    constexpr int kOutputs = 3 * kBand, kRows = kManyRows + 1;
    const int inputs = fitted(kernels.gemms[format], 300);
    Vector weights = normal(kOutputs * inputs), rows = normal(kRows * inputs);
    std::fill_n(rows.begin(), inputs, 1.f);  // the largest sums
    auto projection = [&](const Kernels& set) {
        return Projection({{matrix_of(set.gemms[format], kOutputs, inputs, weights)}, {}}, set, std::make_shared<Pool>(1));
    };
    Projection tested = projection(kernels);
    auto expected = projection(reference).apply(rows.data(), kRows);
    for (int count = 1; count <= kRows; count += count < 13 ? 1 : kRows - 13) {
        auto found = tested.apply(rows.data(), count);
        expect(std::equal(&found[0], &found[count * kOutputs - 1] + 1, &expected[0]), kernels, kernels.gemms[format].format,
               count);
    }
}

// Any levels and group scales, against inputs that are all at the top of their range in some groups.
void test_large_group_sums(const Kernels& kernels, int format) {
    const Gemm& gemm = kernels.gemms[format];
    constexpr int kInputs = kLongestSpan, kRows = 8;
    Vector rows(kRows * kInputs), held(kInputs);
    for (int at = 0; at < kRows * kInputs; at++)
        rows[at] = at % kInputs < 16 << at / kInputs / 2 ? (at / kInputs % 2 ? -1 : 1) : 0;
    for (int byte : {0x11, 0x3b, 0x77, 0xbf, 0xf7}) {  // which are finite as f16 and as MXFP4's exponent
        Arena arena(0);
        auto matrix = std::make_shared<Matrix>(arena, gemm, 1, kInputs);
        std::vector<uint8_t> stored(matrix->row_bytes(Dtype::blocks), uint8_t(byte));
        matrix->fill(0, 1, stored.data(), Dtype::blocks);
        matrix->read(0, held.data());
        auto found = Projection({{matrix}, {}}, kernels, std::make_shared<Pool>(1)).apply(rows.data(), kRows);
        for (int r = 0; r < kRows; r++) {
            double sum = 0, size = 0;
            for (int k = 0; k < kInputs; k++)
                sum += double(held[k]) * rows[r * kInputs + k], size += std::abs(held[k] * rows[r * kInputs + k]);
            expect(!(size < 1e30) || std::abs(found[r * kBand] - sum) <= 0.02 * size, kernels, gemm.format, byte);
        }
    }
}

void test_that_the_self_check_can_fail() {
    Kernels broken = kPortableKernels;
    std::vector<Gemm> gemms(broken.gemms, broken.gemms + broken.formats);
    broken.gemms = gemms.data();
    gemms[&gemm_named(broken, "Q8_0") - broken.gemms].multiply = [](const MatrixView& matrix, int first, int last,
                                                                    const Inputs& inputs, float* out, size_t stride) {
        gemm_named(kPortableKernels, "Q8_0").multiply(matrix, first, last, inputs, out, stride);
        if (inputs.rows == 7) out[6 * stride + first * kBand] *= 1.001f;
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
        for (int format = 0; format < kernels->formats; format++) {
            for (auto [outputs, inputs] : {std::pair{1, 1}, {17, 31}, {33, 65}, {64, 96}, {70, 131}})
                test_products(*kernels, format, outputs, inputs);
            // Several spans. The bound for floats is for short rows, since a sum's rounding grows with its length.
            if (kernels->gemms[format].scale_bytes) test_products(*kernels, format, 35, 700);
            const Gemm& gemm = kernels->gemms[format];
            if (gemm.scale_bytes && gemm.pack) test_aligned_products(*kernels, format);
            if (gemm.repack) test_large_group_sums(*kernels, format);
            if (!gemm.pack) continue;  // the sample model's sizes are not whole blocks
            test_passes(*kernels, format);
            test_trees(*kernels, format);
        }
        test_mixed_formats(*kernels);
    }
#if defined(DRAFTLINE_X86)
    emulate_missing_vnni();
    for (const Kernels* base : usable_kernels()) {
        std::vector<const Kernels*> sets;
        if (base == &kAvx2Kernels) sets = {&kAvxVnniKernels};
        if (base == &kAvx512BwKernels) sets = {base, &kAvx512VnniKernels, &kAvx512AmdKernels};
        for (const Kernels* kernels : sets) {
            std::printf("comparing %s with avx2\n", kernels->name);
            for (int format = 0; format < kernels->formats; format++) test_the_same_bits(*kernels, kAvx2Kernels, format);
        }
    }
#endif
    test_that_the_self_check_can_fail();
    failures += runtime_tests::run();
    for (const std::string& name : missing) std::printf("FAILED: %s was not tested\n", name.c_str());
    return failures || !missing.empty();
}
