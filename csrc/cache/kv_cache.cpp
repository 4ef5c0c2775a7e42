#include "kv_cache.h"

#include <algorithm>

#include "runtime/require.h"

namespace draftline {

constexpr int kMaxSlots = 1 << 24;

KvCache::Claim::Claim(KvCache& cache) {
    require(!cache.claimed_.exchange(true), "the cache is already in use");
    cache_.reset(&cache);
}

size_t KvCache::PageList::first_in_reach(int length, int slack) const {
    return group.window ? std::max(length - slack - std::min(group.window, length), 0) / kPageSlots : 0;
}

void KvCache::PageList::free_before(size_t page) {
    for (; first < page; first++) set(first, nullptr);
}

void KvCache::PageList::set(size_t page, std::shared_ptr<Region> region) {
    if (page >= pages.size()) resize(page + 1);
    pages[page] = region ? reinterpret_cast<uint16_t*>(region->data()) : nullptr;
    regions[page] = std::move(region);
}

void KvCache::PageList::resize(size_t count) {
    regions.resize(count);
    pages.resize(count);
    first = std::min(first, count);
}

KvCache::KvCache(std::shared_ptr<const CacheLayout> layout, Meter meter)
    : layout_(std::move(layout)), meter_(std::move(meter)), recurrent_(*layout_, meter_) {
    for (const CacheGroup& group : layout_->groups) lists_.push_back({group, 0, {}, {}});
}

size_t KvCache::bytes() const {
    size_t total = recurrent_.bytes();
    for (const PageList& list : lists_) total += (list.pages.size() - list.first) * list.group.page_bytes();
    return total;
}

// A group with no layers has null pages, since a mapping cannot be empty.
std::shared_ptr<Region> KvCache::new_page(const CacheGroup& group) const {
    return group.page_size ? metered(std::make_unique<Region>(group.page_bytes()), group.page_bytes(), meter_) : nullptr;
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
    if (!path.empty())
        for (PageList& list : lists_) list.free_before(list.first_in_reach(length_, kWindowSlack));
    length_ += int(path.size());
    pending_.clear();
}

int KvCache::restorable(int length) const {
    require(length >= 0 && length <= length_, "the length must be within the committed tokens");
    for (const PageList& list : lists_)
        if (list.first_in_reach(length, kHeadReach) < list.first) return 0;
    return layout_->is_recurrent() ? recurrent_.restorable(length) : length;
}

void KvCache::truncate(int length) {
    Claim claim(*this);
    length = restorable(length);
    for (PageList& list : lists_)
        if (int last = length / kPageSlots; length % kPageSlots && list.regions[last].use_count() > 1) {
            std::shared_ptr<Region> own = new_page(list.group);
            std::copy_n(list.regions[last]->data(), list.group.page_bytes(), own->data());
            list.set(last, std::move(own));
        }
    for (PageList& list : lists_) {
        list.resize(round_up(length, kPageSlots) / kPageSlots);
        list.free_before(list.first_in_reach(length, kWindowSlack));
    }
    if (layout_->is_recurrent()) recurrent_.truncate(length);
    length_ = length;
    pending_.clear();
}

std::unique_ptr<KvCache> KvCache::fork(int length) {
    Claim claim(*this);
    auto other = std::make_unique<KvCache>(layout_, meter_);
    other->length_ = length_;
    other->lists_ = lists_;
    other->recurrent_ = recurrent_;
    other->truncate(length);
    return other;
}

void KvCache::allocate(int length, int backlog) {
    Claim claim(*this);
    require(length_ == 0 && pending_.empty() && length >= 0 && length <= kMaxSlots && backlog >= 0,
            "only an empty cache can be given a length");
    std::vector<PageList> lists = lists_;  // so that a failure leaves no gaps in an empty cache
    for (PageList& list : lists) {
        size_t first = list.first_in_reach(length, kHeadReach);
        for (size_t page = first; page * kPageSlots < size_t(length); page++) list.set(page, new_page(list.group));
        list.free_before(first);
    }
    if (layout_->is_recurrent()) recurrent_.allocate(length, std::min(backlog, length));
    lists_ = std::move(lists);
    length_ = length;
}

std::vector<Buffer> KvCache::buffers() const {
    std::vector<Buffer> buffers;
    for (const PageList& list : lists_)
        for (size_t page = list.first_in_reach(length_, kHeadReach); page * kPageSlots < size_t(length_); page++)
            buffers.push_back({list.pages[page], list.group.page_bytes()});
    recurrent_.add_buffers(buffers);
    return buffers;
}

void KvCache::reserve(size_t tokens) {
    size_t slots = length_ + pending_.size() + tokens;
    require(slots <= kMaxSlots, "a cache holds at most 2^24 tokens");
    for (PageList& list : lists_)
        while (list.pages.size() * kPageSlots < slots) list.set(list.pages.size(), new_page(list.group));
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
    PagePlace place = layout_->places[layer];
    return {lists_[place.group].pages.data(), place.offset + head * shape.head_size(), shape.dim, shape.padded_dim()};
}

void KvCache::move_slot(int from, int to) {
    for (size_t layer = 0; layer < layout_->layers.size(); layer++) {
        const KvShape& shape = layout_->layers[layer].kv;
        PagePlace place = layout_->places[layer];
        const std::vector<uint16_t*>& pages = lists_[place.group].pages;
        int dim = shape.dim, padded_dim = shape.padded_dim();
        auto key = [&](int slot) { return pages[slot / kPageSlots] + slot % kPageSlots / kPanel * dim * kPanel + slot % kPanel; };
        auto value = [&](int slot) { return pages[slot / kPageSlots] + kPageSlots * dim + slot % kPageSlots * padded_dim; };
        for (int head = 0; head < shape.heads; head++) {
            size_t at = place.offset + head * shape.head_size();
            const uint16_t* source = key(from) + at;
            uint16_t* destination = key(to) + at;
            for (int i = 0; i < dim; i++) destination[i * kPanel] = source[i * kPanel];
            std::copy_n(value(from) + at, padded_dim, value(to) + at);
        }
    }
}

}  // namespace draftline
