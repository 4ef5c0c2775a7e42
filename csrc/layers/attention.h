// Grouped-query attention over a tree of tokens.
#pragma once

#include "block.h"

namespace draftline {

struct Rope {
    Vector frequencies;  // one for each pair that rotates
    float scale;         // on cos and sin
};

class Attention : public ProjectedSublayer {
public:
    struct Config {
        int heads, kv_heads, head_dim;
        float scale;                 // on the queries
        int window;                  // 0 for full attention
        std::shared_ptr<Rope> rope;  // null for none
        Norm query_norm, key_norm;   // over each head
        Norm value_norm{};
        Vector sinks{};               // a score for each head, or empty
        bool gated = false;           // each head's query is followed by a sigmoid gate for its result
        bool keys_as_values = false;  // `qkv` gives no values: they are the keys before their norm
        int kv_layer = -1;            // if not -1, it reads that layer's cache, and `qkv` gives only queries
        float scale_growth = 0;       // queries grow by this times log(1 + floor(position / scale_period))
        int scale_period = 1;
        bool bidirectional = false;      // a token sees all that its sequence's last token in the pass does
        bool head_gates = false;         // `qkv` ends with one sigmoid gate for each head's result
        bool window_from_block = false;  // each window starts where that of the sequence's first live token does
    };

    // `qkv` gives the queries, then the keys, then the values.
    Attention(Linear qkv, Linear output, Config config);

    StateShape state_shape(const CacheLayout& earlier) const override;
    void reserve(PassSizes& sizes) const override;

private:
    int query_stride() const { return (1 + config_.gated) * config_.head_dim; }

    void transform(Pass& pass, int layer) const override;
    float* biased(const Pass& pass, const Token& token, int first) const;
    void norm_and_rotate(const Pass& pass, const Token& token, float* head, const Norm& norm) const;
    void store_kv(Pass& pass, int layer) const;
    void attend(Pass& pass, int layer) const;

    Config config_;
};

}  // namespace draftline
