#include "recurrent_cache.h"

namespace draftline {

size_t RecurrentCache::bytes() const {
    size_t matrices = bool(state_.matrices) + bool(after_chain_);
    return matrices * layout_->matrix_bytes() + (state_.records.size() + pending_.size()) * layout_->record_bytes();
}

void RecurrentCache::keep(const std::vector<int>& path) {
    for (int token : path) state_.records.push_back(pending_[token]);
    state_.length += int(path.size());
    if (state_.length != chain_end_ || (!path.empty() && path.back() + 1 != int(path.size()))) after_chain_.reset();
    pending_.clear();
}

void RecurrentCache::truncate(int length) {
    if (length == 0) state_ = {};
    state_.records.resize(state_.records.size() - (state_.length - length));
    state_.length = length;
    pending_.clear();
    next_matrices_.reset();
    take_up_chain();
}

void RecurrentCache::take_up_chain() {
    if (after_chain_ && chain_end_ == state_.length) state_.matrices = after_chain_, mark_applied();
    after_chain_.reset();
}

RecurrentCache::Record RecurrentCache::new_record() const {
    return metered(std::unique_ptr<float[]>(new float[layout_->record_offsets.back()]), layout_->record_bytes(), meter_);
}

std::shared_ptr<Region> RecurrentCache::new_matrices() const {
    return metered(std::make_unique<Region>(layout_->matrix_bytes()), layout_->matrix_bytes(), meter_);
}

void RecurrentCache::allocate(int length, int backlog) {
    state_ = {layout_->matrix_bytes() ? new_matrices() : nullptr, length - backlog, length, {}};
    while (int(state_.records.size()) < std::min(length, backlog + layout_->taps - 1)) state_.records.push_back(new_record());
}

void RecurrentCache::add_buffers(std::vector<Buffer>& buffers) const {
    if (state_.matrices) buffers.push_back({state_.matrices->data(), layout_->matrix_bytes()});
    for (const Record& record : state_.records) buffers.push_back({record.get(), layout_->record_bytes()});
}

void RecurrentCache::fill_committed(History& history, int from, int position) const {
    int index = position - state_.length + int(state_.records.size());
    for (; from < layout_->taps && index >= 0; from++, index--) history[from] = state_.records[index].get();
}

History RecurrentCache::history(const std::vector<int>& parents, int token) const {
    History history{};
    int back = 0;
    for (; back < layout_->taps && token >= 0; back++, token = parents[token]) history[back] = pending_[token].get();
    fill_committed(history, back, state_.length - 1);
    return history;
}

Walk RecurrentCache::plan(const std::vector<int>& parents, int first, bool updates) {
    constexpr int kLongChain = 33;  // no draft is as long
    int count = int(parents.size());
    if (chain_end_ < 0 || (updates && first == 0)) take_up_chain();
    while (int(pending_.size()) < count) pending_.push_back(new_record());
    Walk walk{layout_, nullptr, nullptr, {}, 0};
    if (!layout_->matrix_bytes()) return walk;

    if (!state_.matrices) state_.matrices = new_matrices();
    bool replays = state_.applied < state_.length;
    next_matrices_ = replays && updates && state_.matrices.use_count() > 1 ? new_matrices() : nullptr;
    walk.before = reinterpret_cast<float*>(state_.matrices->data());
    walk.committed = next_matrices_ ? reinterpret_cast<float*>(next_matrices_->data()) : walk.before;

    int root = Step::kBefore;
    for (int position = state_.applied; position < state_.length; position++) {
        Step& step = walk.steps.emplace_back(Step{{}, root, updates ? Step::kCommitted : 0, -1});
        fill_committed(step.history, 0, position);
        root = step.to;
    }

    bool is_long_chain = updates && first == 0 && count >= kLongChain;
    for (int token = 0; token < count; token++) is_long_chain &= parents[token] == token - 1;
    if (is_long_chain) {
        after_chain_ = new_matrices(), chain_end_ = -(state_.length + count);
        walk.after_chain = reinterpret_cast<float*>(after_chain_->data());
        for (int token = 0; token < count; token++)
            walk.steps.push_back({history(parents, token), token ? Step::kAfterChain : root, Step::kAfterChain, token});
        return walk;
    }

    // The new tokens and their ancestors, as children[parent + 1], last first.
    std::vector<std::vector<int>> children(count + 1);
    for (int token = count - 1; token >= 0; token--)
        if (token >= first || !children[token + 1].empty()) children[parents[token] + 1].push_back(token);
    // A first child is visited last, so it may overwrite its parent's state, and a chain needs one slot.
    struct Visit {
        int token, from, to;
    };
    std::vector<Visit> stack;
    auto push_children = [&](int parent, int slot) {
        const std::vector<int>& own = children[parent + 1];
        for (auto child = own.rbegin(); child != own.rend(); ++child)
            stack.push_back({*child, slot, std::max(0, child == own.rbegin() ? slot : slot + 1)});
    };
    walk.slots = 1;
    for (push_children(-1, root); !stack.empty();) {
        Visit visit = stack.back();
        stack.pop_back();
        walk.steps.push_back({history(parents, visit.token), visit.from, visit.to, std::max(-1, visit.token - first)});
        walk.slots = std::max(walk.slots, visit.to + 1);
        push_children(visit.token, visit.to);
    }
    return walk;
}

void RecurrentCache::finish() {
    if (next_matrices_) state_.matrices = std::move(next_matrices_);
    if (chain_end_ < 0) chain_end_ = -chain_end_;
    mark_applied();
}

void RecurrentCache::mark_applied() {
    state_.applied = state_.length;
    std::vector<Record>& records = state_.records;
    records.erase(records.begin(), records.end() - std::min<size_t>(records.size(), layout_->taps - 1));
}

}  // namespace draftline
