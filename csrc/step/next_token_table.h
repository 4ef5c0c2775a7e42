// The target's likeliest next tokens after short contexts, with back-off from long ones to short.
//
// Observations are kept one by one in a ring, not summed. The oldest then leave by themselves, two tables merge by
// joining, and a query can leave out those of one prompt.
#pragma once

#include <array>
#include <cstdint>

#include "logits.h"

namespace draftline {

constexpr int kContext = 8, kWidth = 8;
using Context = std::array<int32_t, kContext>;  // the latest token first, and -1 before the text

// As a memory file holds it.
struct Observation {
    uint64_t salt, prompt;  // hashes
    Context context;
    int32_t tokens[kWidth];
    uint16_t probabilities[kWidth];  // halves
};

// One request, as the table sees it.
struct TableReader {
    uint64_t salt, prompt;
    Context context{-1, -1, -1, -1, -1, -1, -1, -1};
    std::vector<bool> is_used{};  // by token: whether the text holds it

    Context after(const Path& path) const;
    void extend(const Path& tokens);
};

class NextTokenTable {
public:
    explicit NextTokenTable(int64_t capacity);

    int64_t capacity() const { return capacity_; }
    // Observations are numbered from 0, so this is the next one's number.
    int64_t count() const { return count_; }
    // Those that have been added since there were `count`, and are still here.
    std::vector<Observation> since(int64_t count) const;
    void add(const Observation& observation);
    void learn(const TableReader& reader, const Path& path, Logits row);
    // What has been observed so far will not predict for the prompt that it came from.
    void hide_own_answers() { hidden_until_ = count_; }
    Picks picks_after(const TableReader& reader, const Path& path) const;

private:
    static constexpr int kOrders = 4, kBucketBits = 17;
    using Links = std::array<int64_t, kOrders>;

    static Links buckets_of(const Context& context, uint64_t salt);

    int64_t capacity_, count_ = 0, hidden_until_ = 0;
    std::vector<Observation> ring_;
    // Hash chains, one for each order: each bucket's latest number, and for each observation the one before it.
    std::vector<Links> latest_, earlier_;
};

}  // namespace draftline
