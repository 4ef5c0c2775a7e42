#include "cache.h"

#include <algorithm>

#include "require.h"

namespace draftline {

Cache::Claim::Claim(Cache& cache) {
    require(!cache.claimed_.exchange(true), "the cache is already in use");
    cache_.reset(&cache);
}

Cache::Cache(CacheShape shape, Meter meter)
    : shape_(shape), meter_(std::move(meter)), padded_dim_(int(round_up(shape.dim, kPanel))) {}

std::shared_ptr<Region> Cache::new_page() const {
    auto* page = new Region(page_bytes());
    *meter_ += page->size();
    return {page, [meter = meter_](Region* dead) {
                *meter -= dead->size();
                delete dead;
            }};
}

void Cache::keep(const std::vector<int>& path) {
    Claim claim(*this);
    int parent = -1;
    for (int row : path) {
        require(row >= 0 && row < pending() && pending_[row].parent == parent,
                "the path must run from parent to child through pending rows");
        parent = row;
    }
    for (int i = 0; i < int(path.size()); i++)
        if (path[i] != i) move_slot(length_ + path[i], length_ + i);
    length_ += int(path.size());
    pending_.clear();
}

void Cache::truncate(int length) {
    Claim claim(*this);
    require(length >= 0 && length <= length_, "the length must be within the committed rows");
    if (int last = length / kPageSlots; length % kPageSlots && regions_[last].use_count() > 1) {
        std::shared_ptr<Region> own = new_page();
        std::copy_n(regions_[last]->data(), page_bytes(), own->data());
        pages_[last] = reinterpret_cast<uint16_t*>(own->data());
        regions_[last] = std::move(own);
    }
    length_ = length;
    pending_.clear();
    pages_.resize(round_up(length, kPageSlots) / kPageSlots);
    regions_.resize(pages_.size());
}

std::unique_ptr<Cache> Cache::fork(int length) {
    Claim claim(*this);
    auto other = std::make_unique<Cache>(shape_, meter_);
    other->length_ = length_;
    other->regions_ = regions_;
    other->pages_ = pages_;
    other->truncate(length);
    return other;
}

void Cache::reserve(size_t rows) {
    size_t slots = length_ + pending_.size() + rows;
    require(slots <= 1 << 24, "a cache holds at most 2^24 rows");
    while (pages_.size() * kPageSlots < slots) {
        regions_.push_back(new_page());
        pages_.push_back(reinterpret_cast<uint16_t*>(regions_.back()->data()));
    }
}

Lineage Cache::append(int parent, std::vector<int>& branch) {
    int row = pending(), slot = length_ + row;
    int position = parent < 0 ? length_ : pending_[parent].position + 1;
    int straight = position == slot ? slot + 1 : parent < 0 ? length_ : pending_[parent].straight;
    pending_.push_back({parent, position, straight});
    branch.resize(position + 1 - straight);
    for (auto at = branch.rbegin(); at != branch.rend(); ++at, row = pending_[row].parent)
        *at = length_ + row;
    return {slot, position, straight, branch.data()};
}

HeadView Cache::head(int layer, int head) const {
    return {pages_.data(), (size_t(layer) * shape_.heads + head) * head_size(), shape_.dim, padded_dim_};
}

void Cache::move_slot(int from, int to) {
    int dim = shape_.dim;
    auto key = [&](int slot) {
        return pages_[slot / kPageSlots] + slot % kPageSlots / kPanel * dim * kPanel + slot % kPanel;
    };
    auto value = [&](int slot) {
        return pages_[slot / kPageSlots] + kPageSlots * dim + slot % kPageSlots * padded_dim_;
    };
    for (size_t at = 0; at < page_bytes() / sizeof(uint16_t); at += head_size()) {
        const uint16_t* source = key(from) + at;
        uint16_t* destination = key(to) + at;
        for (int i = 0; i < dim; i++) destination[i * kPanel] = source[i * kPanel];
        std::copy_n(value(from) + at, padded_dim_, value(to) + at);
    }
}

}  // namespace draftline
