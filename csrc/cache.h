// The f16 keys and values of one sequence: a committed run of slots, then a tree of pending ones.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "kernels/kernels.h"
#include "memory.h"

namespace draftline {

struct CacheShape {
    int layers, heads, dim;
    bool operator==(const CacheShape& other) const {
        return layers == other.layers && heads == other.heads && dim == other.dim;
    }
};

class Cache {
public:
    // Exclusive use of a cache. A pass runs without the GIL, so another thread could change it.
    class Claim {
    public:
        explicit Claim(Cache& cache);

    private:
        struct Release {
            void operator()(Cache* cache) const { cache->claimed_ = false; }
        };
        std::unique_ptr<Cache, Release> cache_;
    };

    // Counts the bytes of all pages that are alive, each once however many caches share it.
    using Meter = std::shared_ptr<std::atomic<size_t>>;

    Cache(CacheShape shape, Meter meter);

    const CacheShape& shape() const { return shape_; }
    int length() const { return length_; }
    int pending() const { return int(pending_.size()); }
    size_t page_bytes() const { return head_size() * shape_.layers * shape_.heads * sizeof(uint16_t); }
    size_t bytes() const { return pages_.size() * page_bytes(); }

    // Commits the pending rows of `path`, which runs down from the committed end, and drops the rest.
    void keep(const std::vector<int>& path);
    // Keeps the first `length` committed slots, and frees the pages after them.
    void truncate(int length);
    // A cache of the first `length` committed slots. It shares the pages that they fill.
    std::unique_ptr<Cache> fork(int length);

    // For a pass, which holds the claim:

    // Makes room for `rows` more pending rows.
    void reserve(size_t rows);
    // Adds a pending row under the pending row `parent`, or under the committed end if that is -1.
    // `branch` receives the slots that the result points to.
    Lineage append(int parent, std::vector<int>& branch);
    HeadView head(int layer, int head) const;

private:
    struct Pending {
        int parent, position;
        int straight;   // as in Lineage
    };

    std::shared_ptr<Region> new_page() const;
    size_t head_size() const { return size_t(kPageSlots) * (shape_.dim + padded_dim_); }
    void move_slot(int from, int to);

    CacheShape shape_;
    Meter meter_;
    int padded_dim_;
    int length_ = 0;
    std::vector<Pending> pending_;   // pending row i is in slot length_ + i
    std::vector<std::shared_ptr<Region>> regions_;   // only those that committed slots fill are shared
    std::vector<uint16_t*> pages_;
    std::atomic<bool> claimed_{false};
};

}  // namespace draftline
