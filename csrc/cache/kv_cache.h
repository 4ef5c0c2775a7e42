// The f16 keys and values of one sequence: a committed run of slots, then a tree of pending ones.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "kernels/kernels.h"
#include "runtime/memory.h"

namespace draftline {

// What one layer stores for each token.
struct KvShape {
    int heads, dim;

    int padded_dim() const { return int(round_up(dim, kPanel)); }
    size_t head_size() const { return size_t(kPageSlots) * (dim + padded_dim()); }   // f16 values in a page
    bool operator==(const KvShape& other) const { return heads == other.heads && dim == other.dim; }
};

// A page holds kPageSlots slots of each layer's heads in turn.
struct KvLayout {
    std::vector<KvShape> layers;
    std::vector<size_t> offsets{0};   // of each layer in a page, and of the end, in f16 values

    void add(KvShape shape) {
        layers.push_back(shape);
        offsets.push_back(offsets.back() + shape.heads * shape.head_size());
    }
};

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

    // Counts the bytes of all pages that are alive, each once however many caches share it.
    using Meter = std::shared_ptr<std::atomic<size_t>>;

    KvCache(std::shared_ptr<const KvLayout> layout, Meter meter);

    const KvLayout& layout() const { return *layout_; }
    int length() const { return length_; }
    int pending() const { return int(pending_.size()); }
    size_t page_bytes() const { return layout_->offsets.back() * sizeof(uint16_t); }
    size_t bytes() const { return pages_.size() * page_bytes(); }

    // Commits the pending tokens of `path`, which runs down from the committed end, and drops the rest.
    void keep(const std::vector<int>& path);
    // Keeps the first `length` committed slots, and frees the pages after them.
    void truncate(int length);
    // A cache of the first `length` committed slots. It shares the pages that they fill.
    std::unique_ptr<KvCache> fork(int length);

    // For a pass, which holds the claim:

    // Makes room for `tokens` more pending tokens.
    void reserve(size_t tokens);
    // Adds a pending token under the pending token `parent`, or under the committed end if that is -1.
    // `branch` receives the slots that the result points to.
    SlotPath append(int parent, std::vector<int>& branch);
    HeadView head(int layer, int head) const;

private:
    struct Pending {
        int parent, position;
        int straight;   // as in SlotPath
    };

    std::shared_ptr<Region> new_page() const;
    void move_slot(int from, int to);

    std::shared_ptr<const KvLayout> layout_;
    Meter meter_;
    int length_ = 0;
    std::vector<Pending> pending_;   // pending token i is in slot length_ + i
    std::vector<std::shared_ptr<Region>> regions_;   // only those that committed slots fill are shared
    std::vector<uint16_t*> pages_;
    std::atomic<bool> claimed_{false};
};

}  // namespace draftline
