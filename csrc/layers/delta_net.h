// Qwen3.5's gated delta net. Every token, in prefill too, takes one step of the recurrence from its
// parent's state: the chunked forms are quicker, but round differently.
#pragma once

#include "convolution.h"

namespace draftline {

class DeltaNet : public ProjectedSublayer {
public:
    struct Config {
        int key_heads, value_heads, key_dim, value_dim;
        bool tiled;               // value head h has key head h % key_heads, and not that of its group
        Convolution convolution;  // over the queries, keys and values
        Vector rates, time_bias;  // a head's decay is exp(-rate * softplus(time + time_bias))
        Norm norm;                // over each head's result
    };

    // `input` gives the queries, keys, values and output gates, and then each head's beta and time.
    DeltaNet(Linear input, Linear output, Config config);

    StateShape state_shape(const CacheLayout&) const override;
    void reserve(PassSizes& sizes) const override;

private:
    static constexpr int kStepsTogether = 8;

    // The floats of one step's query, key and value, and of an output that nothing reads.
    size_t step_size() const { return stride_for(2 * (config_.key_dim + config_.value_dim)); }
    // A record has the convolution's inputs, and then each head's beta and decay.
    int channels() const { return 2 * config_.key_heads * config_.key_dim + output_.inputs(); }
    size_t head_size() const { return round_up(config_.value_dim, kPanel) * config_.key_dim; }

    void transform(Pass& pass, int layer) const override;
    void write_record(const Pass& pass, const Token& token, float* record) const;
    void run_head(const Pass& pass, const Walk& walk, int layer, int head, float* scratch) const;

    Config config_;
    Norm query_norm_, key_norm_;
};

}  // namespace draftline
