// The state of one sequence's recurrent layers.
//
// A pending token has only a record of its inputs, and `keep` only moves records. The next pass
// replays the kept ones into the matrices, on its way to the new tokens. So a step reads and writes
// the matrices once, and a rejected token leaves no trace in them.
//
// Replaying would double the work of prefill. So a long chain leaves its last state in a second set of
// matrices, which the next pass takes up if the whole chain was kept.
#pragma once

#include <array>

#include "layout.h"

namespace draftline {

constexpr int kMaxTaps = 8;

// A token's record and then its ancestors', nearest first. They are null before the text starts.
using History = std::array<float*, kMaxTaps>;

// One step of the recurrence. `from` and `to` are slots: a constant here, or from 0 up in scratch.
struct Step {
    static constexpr int kAfterChain = -3, kBefore = -2, kCommitted = -1;

    History history;
    int from, to;
    int token;  // among the sequence's new ones, or -1 if it is only replayed
};

// The steps of one sequence in one pass: the kept tokens, and then the tree, depth first.
struct Walk {
    const CacheLayout* layout;
    float *before, *committed;  // the matrices without the kept tokens, and with them
    std::vector<Step> steps;
    int slots;
    int first_token = 0;  // in the pass
    float* after_chain = nullptr;
};

class RecurrentCache {
public:
    RecurrentCache(const CacheLayout& layout, Meter meter) : layout_(&layout), meter_(std::move(meter)) {}

    size_t bytes() const;

    void keep(const std::vector<int>& path);
    // The matrices cannot give back a token that they have taken in.
    int restorable(int length) const { return length >= state_.applied ? length : 0; }
    // `length` must be restorable. Copies share what neither changes.
    void truncate(int length);

    // The kept tokens that the matrices have yet to take in.
    int backlog() const { return state_.length - state_.applied; }
    // Makes room for a state that is then written into its buffers.
    void allocate(int length, int backlog);
    void add_buffers(std::vector<Buffer>& buffers) const;

    // For a pass:

    // Takes all the memory for tokens [first, end) of the pending tree with these parents. A pass that
    // skips layers must not update the matrices, and replays the kept tokens in scratch.
    Walk plan(const std::vector<int>& parents, int first, bool updates);
    History history(const std::vector<int>& parents, int token) const;
    // After a pass that updates.
    void finish();

private:
    using Record = std::shared_ptr<float[]>;

    struct State {
        std::shared_ptr<Region> matrices;  // or null before any token
        int applied = 0;                   // the tokens that they sum up
        int length = 0;
        std::vector<Record> records;  // of the last tokens: those not applied, and all that they read
    };

    Record new_record() const;
    std::shared_ptr<Region> new_matrices() const;
    // Takes the matrices that a long chain left, if all of it was kept, and otherwise frees them.
    void take_up_chain();
    // The matrices now sum up every kept token.
    void mark_applied();
    // Fills `history` from entry `from` on, going back from the committed token at `position`.
    void fill_committed(History& history, int from, int position) const;

    const CacheLayout* layout_;
    Meter meter_;
    State state_;
    std::vector<Record> pending_;
    std::shared_ptr<Region> next_matrices_;  // where a pass writes, if the present ones are shared
    std::shared_ptr<Region> after_chain_;
    int chain_end_ = 0;  // the length that those sum up, negated until their pass has finished
};

}  // namespace draftline
