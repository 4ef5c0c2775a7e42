#include "self_check.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "layers/output.h"
#include "layers/delta_net.h"
#include "layers/mlp.h"
#include "layers/moe.h"

namespace draftline {

namespace {

constexpr int kVocabulary = 21, kHidden = 36, kInner = 40, kHeads = 2, kDim = 18;

float uniform(std::minstd_rand& random) { return float(random() % 2001) / 1000 - 1; }

bool close(const Vector& found, const Vector& expected, double tolerance) {
    double error = 0, size = 0;
    for (size_t i = 0; i < found.size(); i++) {
        error += double(found[i] - expected[i]) * (found[i] - expected[i]);
        size += double(expected[i]) * expected[i];
    }
    return error <= size * tolerance * tolerance;
}

bool model_agrees(const Kernels& kernels, int format) {
    constexpr int kTokens = 13 * 14 / 2;  // passes of 1 to 13 tokens
    Model tested = sample_model(kernels, format, 1), portable = sample_model(kPortableKernels, format, 1);
    Vector found = sample_logits(tested, kTokens, 1, 1);
    // Rounding activations to 8 bits magnifies a difference in the last place.
    double tolerance = kernels.gemms[format].activation_bits == 8 ? 5e-3 : 3e-4;
    return close(found, sample_logits(portable, kTokens, kTokens, 0), tolerance) &&
           found == sample_logits(tested, kTokens, kTokens, 0);
}

bool product_agrees(const Kernels& kernels, int format) {
    constexpr int kInputs = 2 * kLongestSpan, kOutputs = 2 * kBand, kRows = kManyRows + 1, kTallest = 8;
    std::minstd_rand random;
    Vector rows(kRows * kInputs);
    for (float& value : rows) value = uniform(random);
    auto readout = [&](const Kernels& set) {
        return Readout({}, {sample_blocks(set.gemms[format], kOutputs, kInputs), {}}, set, std::make_shared<Pool>(1));
    };
    auto product = [&](Readout& readout, int count) {
        auto out = readout.logits(rows.data(), count, {});
        return Vector(out.get(), out.get() + count * kOutputs);
    };
    Readout tested = readout(kernels), portable = readout(kPortableKernels);
    Vector all = product(tested, kRows);
    for (int count = 1; count <= kTallest; count++)
        if (product(tested, count) != Vector(all.begin(), all.begin() + count * kOutputs)) return false;
    return close(all, product(portable, kRows), 1e-4);
}

}  // namespace

std::shared_ptr<Matrix> sample_blocks(const Gemm& gemm, int outputs, int inputs) {
    constexpr int kDistinct = 13;
    Arena arena(0);
    std::minstd_rand random;
    Matrix trial(arena, gemm, 1, gemm.span);
    std::vector<uint8_t> blocks, block(gemm.stored_bytes), rows;
    while (blocks.size() < kDistinct * block.size()) {
        for (uint8_t& byte : block) byte = uint8_t(random() >> 8);
        Vector weights(gemm.span);
        trial.fill(0, 1, block.data(), Dtype::blocks);
        trial.read(0, weights.data());
        float size = std::sqrt(std::inner_product(weights.begin(), weights.end(), weights.begin(), 0.f) / gemm.span);
        if (size > 0.1f && size < 2) blocks.insert(blocks.end(), block.begin(), block.end());
    }
    for (int index = 0; index < outputs * inputs / gemm.span; index++)
        std::copy_n(&blocks[random() % kDistinct * block.size()], block.size(), std::back_inserter(rows));
    auto matrix = std::make_shared<Matrix>(arena, gemm, outputs, inputs);
    matrix->fill(0, outputs, rows.data(), Dtype::blocks);
    return matrix;
}

Model sample_model(const Kernels& kernels, int format, int threads) {
    Arena arena(0);
    std::minstd_rand random;
    auto values = [&](int count, float middle, float range) {
        Vector drawn(count);
        for (float& value : drawn) value = middle + range * uniform(random);
        return drawn;
    };
    auto matrix = [&](int outputs, int inputs, int experts = 1) {
        auto packed = std::make_shared<Matrix>(arena, kernels.gemms[format], outputs, inputs, experts);
        for (int expert = 0; expert < experts; expert++)
            packed->fill(0, outputs, values(outputs * inputs, 0, 2 / std::sqrt(float(inputs))).data(), Dtype::f32, expert);
        return packed;
    };
    auto linear = [&](int outputs, int inputs, int experts = 1) {
        return Linear{{matrix(outputs, inputs, experts)}, values(experts * outputs, 0, 0.2f)};
    };
    auto norm = [&](int size) { return Norm{values(size, 1, 0.2f), 1e-6f}; };
    // Braces fix the order in which values are drawn. One format has a window, and another GELU.
    Attention::Config config{
        kHeads,     1,         kDim, 0.25f, format == 2 ? 11 : 0, std::make_shared<Rope>(Rope{values(kDim / 2, 0.3f, 0.3f), 1}),
        norm(kDim), norm(kDim)};
    Attention attention{linear((kHeads + 2) * kDim, kHidden), linear(kHidden, kHeads * kDim), config};
    Mlp mlp{linear(2 * kInner, kHidden), linear(kHidden, kInner), format == 1 ? Activation::gelu_tanh : Activation::silu};
    std::vector<Layer> layers{
        {{norm(kHidden), std::make_shared<Attention>(attention), {}}, {{norm(kHidden), std::make_shared<Mlp>(mlp), {}}}}};
    // The kernels that no weight format touches need only one.
    if (format == 0) {
        constexpr int kChannels = (2 + kHeads) * kDim, kTaps = 3, kExperts = 3;
        DeltaNet delta_net{linear(kChannels + kHeads * (kDim + 2), kHidden),
                           linear(kHidden, kHeads * kDim),
                           {1,
                            kHeads,
                            kDim,
                            kDim,
                            false,
                            {values(kTaps * kChannels, 0, 1), {}, kTaps},
                            values(kHeads, 0.3f, 0.2f),
                            values(kHeads, 0, 1),
                            norm(kDim)}};
        Moe moe{linear(kExperts, kHidden),
                {2, false, true, {}, values(kExperts, 1, 0.2f), {}},
                {linear(2 * kInner, kHidden, kExperts), linear(kHidden, kInner, kExperts), Activation::silu, 1.7f, 1, {}}};
        layers.insert(layers.begin(), Layer{{norm(kHidden), std::make_shared<DeltaNet>(delta_net), {}},
                                            {{norm(kHidden), std::make_shared<Moe>(moe), {}}}});
    }
    ModelSpec spec{std::make_shared<TokenInput>(matrix(kVocabulary, kHidden), 3.f),
                   layers,
                   norm(kHidden),
                   {matrix(kVocabulary, kHidden), {1, format == 0 ? 3.f : 0}}};
    return Model(std::move(spec), kernels, std::make_shared<Pool>(threads));
}

std::vector<float> sample_logits(Model& model, int tokens, int chunk, int growth) {
    std::vector<float> logits;
    std::shared_ptr<KvCache> cache = model.new_cache();
    for (; cache->length() < tokens; chunk += growth) {
        SequenceInput sequence{cache, {}, {}, {}};
        for (int index = 0, at = cache->length(); index < chunk && at < tokens; index++, at++) {
            sequence.tokens.push_back((at * at + at / 3) % kVocabulary);
            sequence.parents.push_back(index - 1);
            sequence.logits_indices.push_back(index);
        }
        Outputs out = model.forward({sequence}, {}, {});
        for (size_t row = 0; row < out.logits_rows; row++) {
            const float* first = &out.logits[row * out.logits_stride];
            logits.insert(logits.end(), first, first + kVocabulary);
        }
        cache->keep(sequence.logits_indices);
    }
    return logits;
}

bool agrees_with_portable(const Kernels& kernels) {
    for (int format = 0; format < kernels.formats; format++)
        if (!(kernels.gemms[format].repack ? product_agrees : model_agrees)(kernels, format)) return false;
    return true;
}

}  // namespace draftline
