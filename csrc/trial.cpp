#include "trial.h"

#include <cmath>
#include <random>

namespace draftline {

namespace {

constexpr int kVocabulary = 21, kHidden = 36, kInner = 40, kHeads = 2, kDim = 18;

}  // namespace

Model trial_model(const Kernels& kernels, Format format, int threads) {
    Arena arena;
    std::minstd_rand random;
    auto values = [&](int count, float middle, float spread) {
        Vector drawn(count);
        for (float& value : drawn) value = middle + spread * (float(random() % 2001) / 1000 - 1);
        return drawn;
    };
    auto linear = [&](int outputs, int inputs) {
        auto matrix = std::make_shared<Matrix>(arena, kernels, format, outputs, inputs);
        matrix->fill(0, outputs, values(outputs * inputs, 0, 2 / std::sqrt(float(inputs))).data(), Format::f32);
        return Linear{matrix, values(outputs, 0, 0.2f)};
    };
    auto norm = [&](int size) { return values(size, 1, 0.2f); };
    auto layer = [&](int window) {
        return Layer{norm(kHidden), linear((kHeads + 2) * kDim, kHidden), norm(kDim), norm(kDim), 0, window,
                     linear(kHidden, kHeads * kDim), {}, norm(kHidden), linear(2 * kInner, kHidden),
                     linear(kHidden, kInner), {}, {}, false};
    };
    Architecture net{kHeads, 1, kDim, 1e-6f, 3, 0.25f,
                     format == Format::f16 ? Activation::gelu_tanh : Activation::silu,
                     {{values(kDim / 2, 0.3f, 0.3f), 1}}, linear(kVocabulary, kHidden).matrix,
                     {layer(format == Format::bf16 ? 11 : 0)}, norm(kHidden), linear(kVocabulary, kHidden).matrix, {}};
    return Model(std::move(net), kernels, std::make_shared<Pool>(threads));
}

std::vector<float> trial_logits(Model& model, int tokens, int rows, int growth) {
    std::vector<float> logits;
    std::shared_ptr<Cache> cache = model.new_cache();
    for (; cache->length() < tokens; rows += growth) {
        Rows pass{cache, {}, {}, {}, nullptr};
        for (int row = 0, at = cache->length(); row < rows && at < tokens; row++, at++) {
            pass.tokens.push_back((at * at + at / 3) % kVocabulary);
            pass.parents.push_back(row - 1);
            pass.wanted.push_back(row);
        }
        Outputs out = model.forward({pass}, {}, {});
        for (size_t row = 0; row < out.wanted; row++) {
            const float* first = &out.logits[row * out.logits_stride];
            logits.insert(logits.end(), first, first + kVocabulary);
        }
        cache->keep(pass.wanted);
    }
    return logits;
}

bool agrees_with_portable(const Kernels& kernels) {
    constexpr int kTokens = 13 * 14 / 2;   // passes of 1 to 13 rows
    for (Format format : kFormats) {
        Model ours = trial_model(kernels, format, 1), portable = trial_model(kPortableKernels, format, 1);
        std::vector<float> found = trial_logits(ours, kTokens, 1, 1);
        std::vector<float> expected = trial_logits(portable, kTokens, kTokens, 0);
        double error = 0, size = 0;
        for (size_t i = 0; i < found.size(); i++) {
            error += double(found[i] - expected[i]) * (found[i] - expected[i]);
            size += double(expected[i]) * expected[i];
        }
        // int4 and w8a8 round their inputs to 8 bits, which magnifies a difference in the last place.
        double tolerance = format == Format::int4 || format == Format::w8a8 ? 5e-3 : 3e-4;
        if (!(error <= size * tolerance * tolerance) || found != trial_logits(ours, kTokens, kTokens, 0)) return false;
    }
    return true;
}

}  // namespace draftline
