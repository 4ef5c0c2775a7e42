// Grouped-query attention over a tree of tokens.
#pragma once

#include "block.h"

namespace draftline {

struct Token;

struct Rope {
    Vector frequencies;   // one for each pair that rotates
    float scale;          // on cos and sin
};

class Attention : public Sublayer {
public:
    struct Config {
        int heads, kv_heads, head_dim;
        float scale;                  // on the queries
        int window;                   // 0 for full attention
        std::shared_ptr<Rope> rope;   // null for none
        Norm query_norm, key_norm;    // over each head
    };

    // `qkv` gives the queries, then the keys, then the values.
    Attention(Linear qkv, Linear output, Config config);

    KvShape kv_shape() const override { return {config_.kv_heads, config_.head_dim}; }
    void reserve(PassSizes& sizes) const override;
    void run(Pass& pass, int layer) const override;

private:
    float* finish_head(Pass& pass, const Token& token, int head, const Norm& norm) const;
    void store_kv(Pass& pass, int layer) const;
    void attend(Pass& pass, int layer) const;

    Config config_;
};

}  // namespace draftline
