// The f16 keys and values of one sequence: a committed run of slots, then a tree of pending ones.
// It keeps the state of any recurrent layers in step with them.
//
// Each cache group has a list of pages. A window's pages are freed behind it, and leave a gap in their list,
// so that a committed token's slot is always its position.
#pragma once

#include "recurrent_cache.h"

namespace draftline {

// A window keeps this many tokens more than it reads, so that a cache can go back a little.
constexpr int kWindowSlack = 16;
// A head that reads its target's cache may see this many tokens more than the window.
constexpr int kHeadReach = 1;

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
    size_t bytes() const;

    // Commits the pending tokens of `path`, which runs down from the committed end, and drops the rest.
    void keep(const std::vector<int>& path);
    // Returns `length` if the cache can go back to it, or else 0. The last kept path is always in reach.
    int restorable(int length) const;
    // Keeps the first restorable(length) committed slots, and frees all that the next token will not need.
    void truncate(int length);
    // A cache of as many slots. It shares the pages that they fill.
    std::unique_ptr<KvCache> fork(int length);

    // For keeping a cache on disk. An empty one is given a length, and is then written through its buffers.
    void allocate(int length, int backlog);
    // The first group's pages, then those that the windows read, then the recurrent state.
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

    struct PageList {
        CacheGroup group;
        size_t first = 0;                              // those before it are freed
        std::vector<std::shared_ptr<Region>> regions;  // only those that committed slots fill are shared
        std::vector<uint16_t*> pages;

        // The first page that is in reach of the window at `length`, with `slack` tokens more.
        size_t first_in_reach(int length, int slack) const;
        void free_before(size_t page);
        void set(size_t page, std::shared_ptr<Region> region);
        void resize(size_t count);
    };

    std::shared_ptr<Region> new_page(const CacheGroup& group) const;
    void move_slot(int from, int to);

    std::shared_ptr<const CacheLayout> layout_;
    Meter meter_;
    RecurrentCache recurrent_;
    int length_ = 0;
    std::vector<Pending> pending_;  // pending token i is in slot length_ + i
    std::vector<PageList> lists_;   // one for each group
    std::atomic<bool> claimed_{false};
};

}  // namespace draftline
