// The f16 keys and values of one sequence: a committed run of slots, then a tree of pending ones.
// It keeps the state of any recurrent layers in step with them.
#pragma once

#include "recurrent_cache.h"

namespace draftline {

class KvCache {
public:
    // Exclusive use of a cache. A pass runs without the GIL, so another thread could change it.
    class Claim {
    public:
        explicit Claim(KvCache& cache);

    private:
        struct Release {
            void operator()(KvCache* cache) const { cache->claimed_ = false; }
        };
        std::unique_ptr<KvCache, Release> cache_;
    };

    KvCache(std::shared_ptr<const CacheLayout> layout, Meter meter);

    const CacheLayout& layout() const { return *layout_; }
    int length() const { return length_; }
    int pending() const { return int(pending_.size()); }
    size_t page_bytes() const { return layout_->page_offsets.back() * sizeof(uint16_t); }
    size_t bytes() const { return pages_.size() * page_bytes() + recurrent_.bytes(); }

    // Commits the pending tokens of `path`, which runs down from the committed end, and drops the rest.
    void keep(const std::vector<int>& path);
    // With recurrent layers, a cache can go back only to a snapshot, or into the last kept path.
    void snapshot();
    int restorable(int length) const;
    // Keeps the first restorable(length) committed slots, and frees the pages after them.
    void truncate(int length);
    // A cache of as many slots. It shares the pages that they fill.
    std::unique_ptr<KvCache> fork(int length);

    // For keeping a cache on disk. An empty one is given a length, and is then written through its buffers.
    void allocate(int length, int backlog);
    std::vector<Buffer> buffers() const;

    // For a pass, which holds the claim:

    // Makes room for `tokens` more pending tokens.
    void reserve(size_t tokens);
    RecurrentCache& recurrent() { return recurrent_; }
    // Those of the pending tokens, followed by `more`.
    std::vector<int> parents_with(const std::vector<int>& more) const;
    // Adds a pending token under the pending token `parent`, or under the committed end if that is -1.
    // Returns its index among them.
    int append(int parent);
    // Of a pending token. `branch` receives the slots that the result points to.
    SlotPath path_of(int token, std::vector<int>& branch) const;
    HeadView head(int layer, int head) const;

private:
    struct Pending {
        int parent, position;
        int straight;  // as in SlotPath
    };

    std::shared_ptr<Region> new_page() const;
    void move_slot(int from, int to);

    std::shared_ptr<const CacheLayout> layout_;
    Meter meter_;
    RecurrentCache recurrent_;
    int length_ = 0;
    std::vector<Pending> pending_;                  // pending token i is in slot length_ + i
    std::vector<std::shared_ptr<Region>> regions_;  // only those that committed slots fill are shared
    std::vector<uint16_t*> pages_;
    std::atomic<bool> claimed_{false};
};

}  // namespace draftline
