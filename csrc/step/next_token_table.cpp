#include "next_token_table.h"

#include "runtime/require.h"

namespace draftline {

namespace {

constexpr int kOrderLengths[] = {1, 2, 3, 5, kContext + 1};  // the lengths of context that are indexed, and an end
constexpr int kRecent = 32;                                  // observations read for each order
constexpr float kLeastPick = 0.03f;
// For each length of context, how many observations the shorter contexts count as.
constexpr float kPriors[kContext] = {4, 2, 2, 3, 4, 6, 8, 8};
// Weights: for each token of a context that matches beyond a mismatch, for an observation from the same prompt, and
// for a token that the text already holds. Together they add 3% to the tokens of a pass.
constexpr float kFurtherMatch = 2, kSamePrompt = 3, kUsedToken = 3;

// For numbers from 0 to 1. A half is a float with 13 fewer bits of fraction, and an exponent that is 112 less.
uint16_t to_half(float value) {
    uint32_t bits;
    value *= 0x1p-112f;
    std::memcpy(&bits, &value, 4);
    return uint16_t((bits + 0x1000) >> 13);
}

float from_half(uint16_t half) {
    float value;
    uint32_t bits = uint32_t(half & 0x7FFF) << 13;
    std::memcpy(&value, &bits, 4);
    return value * 0x1p112f;
}

}  // namespace

Context TableReader::after(const Path& path) const {
    Context found;
    int drafted = int(std::min<size_t>(path.size(), kContext));
    std::copy_n(context.begin(), kContext - drafted, std::copy_n(path.rbegin(), drafted, found.begin()));
    return found;
}

void TableReader::extend(const Path& tokens) {
    context = after(tokens);
    for (int token : tokens) {
        require(token >= 0, "a token is outside the vocabulary");
        if (size_t(token) >= is_used.size()) is_used.resize(size_t(token) + 1);
        is_used[token] = true;
    }
}

NextTokenTable::NextTokenTable(int64_t capacity) : capacity_(capacity), latest_(1 << kBucketBits, {-1, -1, -1, -1}) {
    require(capacity > 0, "a table needs room");
    ring_.reserve(capacity), earlier_.reserve(capacity);
}

NextTokenTable::Links NextTokenTable::buckets_of(const Context& context, uint64_t salt) {
    Links buckets;
    for (int order = 0, length = 0; order < kOrders; order++) {
        for (; length < kOrderLengths[order]; length++) salt = (salt + uint32_t(context[length]) + 2) * 0x9E3779B97F4A7C15;
        buckets[order] = salt >> (64 - kBucketBits);
    }
    return buckets;
}

std::vector<Observation> NextTokenTable::since(int64_t count) const {
    std::vector<Observation> found;
    for (int64_t number = std::max({count, count_ - capacity_, int64_t(0)}); number < count_; number++)
        found.push_back(ring_[number % capacity_]);
    return found;
}

void NextTokenTable::add(const Observation& observation) {
    if (count_ < capacity_) ring_.emplace_back(), earlier_.emplace_back();
    ring_[count_ % capacity_] = observation;
    Links buckets = buckets_of(observation.context, observation.salt);
    for (int order = 0; order < kOrders; order++)
        earlier_[count_ % capacity_][order] = std::exchange(latest_[buckets[order]][order], count_);
    count_++;
}

void NextTokenTable::learn(const TableReader& reader, const Path& path, Logits row) {
    Observation observation{reader.salt, reader.prompt, reader.after(path), {}, {}};
    Picks best = likeliest(row, kWidth);
    for (size_t rank = 0; rank < best.size(); rank++) {
        observation.tokens[rank] = best[rank].first;
        observation.probabilities[rank] = to_half(best[rank].second);
    }
    if (!best.empty()) add(observation);
}

Picks NextTokenTable::picks_after(const TableReader& reader, const Path& path) const {
    struct Evidence {
        const Observation* observation;
        int length;  // of the context that matches
        float tilt;
    };
    Context context = reader.after(path);
    Links buckets = buckets_of(context, reader.salt);
    std::vector<Evidence> found;
    found.reserve(kOrders * kRecent);
    int counts[kContext + 1] = {};
    for (int order = 0; order < kOrders; order++) {
        int64_t number = latest_[buckets[order]][order];
        for (int read = 0; read < kRecent && number >= std::max<int64_t>(count_ - capacity_, 0); read++) {
            const Observation& observation = ring_[number % capacity_];
            bool is_own = observation.prompt == reader.prompt, is_hidden = is_own && number < hidden_until_;
            number = earlier_[number % capacity_][order];
            int length = int(std::mismatch(context.begin(), context.end(), observation.context.begin()).first - context.begin());
            bool is_this_order = length >= kOrderLengths[order] && length < kOrderLengths[order + 1];
            if (!is_this_order || is_hidden || observation.salt != reader.salt) continue;
            float tilt = is_own ? kSamePrompt : 1;
            for (int at = length; at < kContext; at++) tilt *= context[at] == observation.context[at] ? kFurtherMatch : 1;
            found.push_back({&observation, length, tilt});
            counts[length]++;
        }
    }

    // The estimate at each length is the mean of those that match so far, with the next shorter estimate as its prior.
    float weights[kContext + 1] = {}, left = 1, tilted = 0;
    for (int length = kContext, matching = 0; length > 0; length--) {
        if (!(matching += counts[length])) continue;
        weights[length] = left / (float(matching) + kPriors[length - 1]);
        left = weights[length] * kPriors[length - 1];
    }
    for (int length = 1; length <= kContext; length++) weights[length] += weights[length - 1];
    for (const Evidence& evidence : found) tilted += weights[evidence.length] * evidence.tilt;

    Picks picks;
    picks.reserve(64);
    float total = 0, boosted = 0;
    for (auto [observation, length, tilt] : found) {
        for (int rank = 0; rank < kWidth; rank++) {
            int token = observation->tokens[rank];
            float mass = from_half(observation->probabilities[rank]) * weights[length] * tilt * (1 - left) / tilted;
            if (mass <= kLeastPick / 20) continue;
            total += mass;
            boosted += mass *= size_t(token) < reader.is_used.size() && reader.is_used[token] ? kUsedToken : 1;
            auto same = std::find_if(picks.begin(), picks.end(), [&](Pick pick) { return pick.first == token; });
            if (same == picks.end()) picks.emplace_back(token, mass);
            else same->second += mass;
        }
    }
    for (Pick& pick : picks) pick.second *= total / boosted;
    picks.erase(std::remove_if(picks.begin(), picks.end(), [](Pick pick) { return pick.second <= kLeastPick; }), picks.end());
    return picks;
}

}  // namespace draftline
