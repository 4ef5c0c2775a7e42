#include "kv_cache.h"

#include <algorithm>

#include "runtime/require.h"

namespace draftline {

KvCache::Claim::Claim(KvCache& cache) {
    require(!cache.claimed_.exchange(true), "the cache is already in use");
    cache_.reset(&cache);
}

KvCache::KvCache(std::shared_ptr<const CacheLayout> layout, Meter meter)
    : layout_(std::move(layout)), meter_(std::move(meter)), recurrent_(*layout_, meter_) {}

// A model with no attention has empty pages, and a mapping cannot be empty.
std::shared_ptr<Region> KvCache::new_page() const {
    return metered(std::make_unique<Region>(std::max<size_t>(page_bytes(), 1)), page_bytes(), meter_);
}

void KvCache::keep(const std::vector<int>& path) {
    Claim claim(*this);
    int parent = -1;
    for (int token : path) {
        require(token >= 0 && token < pending() && pending_[token].parent == parent,
                "the path must run from parent to child through pending tokens");
        parent = token;
    }
    if (layout_->is_recurrent()) recurrent_.keep(path);
    for (int i = 0; i < int(path.size()); i++)
        if (path[i] != i) move_slot(length_ + path[i], length_ + i);
    length_ += int(path.size());
    pending_.clear();
}

void KvCache::snapshot() {
    Claim claim(*this);
    if (layout_->is_recurrent()) recurrent_.snapshot();
}

int KvCache::restorable(int length) const {
    require(length >= 0 && length <= length_, "the length must be within the committed tokens");
    return layout_->is_recurrent() ? recurrent_.restorable(length) : length;
}

void KvCache::truncate(int length) {
    Claim claim(*this);
    length = restorable(length);
    if (int last = length / kPageSlots; length % kPageSlots && regions_[last].use_count() > 1) {
        std::shared_ptr<Region> own = new_page();
        std::copy_n(regions_[last]->data(), page_bytes(), own->data());
        pages_[last] = reinterpret_cast<uint16_t*>(own->data());
        regions_[last] = std::move(own);
    }
    if (layout_->is_recurrent()) recurrent_.truncate(length);
    length_ = length;
    pending_.clear();
    pages_.resize(round_up(length, kPageSlots) / kPageSlots);
    regions_.resize(pages_.size());
}

std::unique_ptr<KvCache> KvCache::fork(int length) {
    Claim claim(*this);
    auto other = std::make_unique<KvCache>(layout_, meter_);
    other->length_ = length_;
    other->regions_ = regions_;
    other->pages_ = pages_;
    other->recurrent_ = recurrent_;
    other->truncate(length);
    return other;
}

void KvCache::allocate(int length, int backlog) {
    Claim claim(*this);
    require(length_ == 0 && pending_.empty() && length >= 0 && backlog >= 0, "only an empty cache can be given a length");
    reserve(length);
    if (layout_->is_recurrent()) recurrent_.allocate(length, std::min(backlog, length));
    length_ = length;
}

std::vector<Buffer> KvCache::buffers() const {
    std::vector<Buffer> buffers;
    for (uint16_t* page : pages_) buffers.push_back({page, page_bytes()});
    recurrent_.add_buffers(buffers);
    return buffers;
}

void KvCache::reserve(size_t tokens) {
    size_t slots = length_ + pending_.size() + tokens;
    require(slots <= 1 << 24, "a cache holds at most 2^24 tokens");
    while (pages_.size() * kPageSlots < slots) {
        regions_.push_back(new_page());
        pages_.push_back(reinterpret_cast<uint16_t*>(regions_.back()->data()));
    }
}

std::vector<int> KvCache::parents_with(const std::vector<int>& more) const {
    std::vector<int> parents;
    for (const Pending& token : pending_) parents.push_back(token.parent);
    parents.insert(parents.end(), more.begin(), more.end());
    return parents;
}

int KvCache::append(int parent) {
    int token = pending(), slot = length_ + token;
    int position = parent < 0 ? length_ : pending_[parent].position + 1;
    int straight = position == slot ? slot + 1 : parent < 0 ? length_ : pending_[parent].straight;
    pending_.push_back({parent, position, straight});
    return token;
}

SlotPath KvCache::path_of(int token, std::vector<int>& branch) const {
    int slot = length_ + token, position = pending_[token].position, straight = pending_[token].straight;
    branch.resize(position + 1 - straight);
    for (auto at = branch.rbegin(); at != branch.rend(); ++at, token = pending_[token].parent) *at = length_ + token;
    return {slot, position, straight, branch.data()};
}

HeadView KvCache::head(int layer, int head) const {
    const KvShape& shape = layout_->layers[layer].kv;
    return {pages_.data(), layout_->page_offsets[layer] + head * shape.head_size(), shape.dim, shape.padded_dim()};
}

void KvCache::move_slot(int from, int to) {
    for (size_t layer = 0; layer < layout_->layers.size(); layer++) {
        const KvShape& shape = layout_->layers[layer].kv;
        int dim = shape.dim, padded_dim = shape.padded_dim();
        auto key = [&](int slot) {
            return pages_[slot / kPageSlots] + slot % kPageSlots / kPanel * dim * kPanel + slot % kPanel;
        };
        auto value = [&](int slot) { return pages_[slot / kPageSlots] + kPageSlots * dim + slot % kPageSlots * padded_dim; };
        for (size_t at = layout_->page_offsets[layer]; at < layout_->page_offsets[layer + 1]; at += shape.head_size()) {
            const uint16_t* source = key(from) + at;
            uint16_t* destination = key(to) + at;
            for (int i = 0; i < dim; i++) destination[i * kPanel] = source[i * kPanel];
            std::copy_n(value(from) + at, padded_dim, value(to) + at);
        }
    }
}

}  // namespace draftline
