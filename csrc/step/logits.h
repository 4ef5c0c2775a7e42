// One row of logits, and the loops that find its best tokens without sorting it.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>
#include <vector>

#include "runtime/maths.h"

namespace draftline {

using Pick = std::pair<int, float>;  // a token, and its probability or its score
using Picks = std::vector<Pick>;
using Path = std::vector<int>;  // drafted tokens

// In a sparse row, this stands for all the tokens that are not listed.
constexpr int kOtherTokens = -1;
// Nats below the best token, beyond which a token is not worth drafting or learning.
constexpr float kDraftWindow = 8;

struct Logits {
    const float* values;
    int size;
    const int* tokens = nullptr;   // a sparse row lists them; otherwise value i is token i's
    const float* peaks = nullptr;  // what find_peaks gives, if the model has run it

    int token(int index) const { return tokens ? tokens[index] : index; }
};

constexpr int kRun = 32;

// Writes the maximum of each run of these logits, or NaN for a run that holds one.
inline void find_peaks(const float* logits, int size, float* peaks) {
    using Four = float __attribute__((vector_size(16)));
    for (int first = 0; first < size; first += kRun) {
        Four parts[kRun / 4];
        if (first + kRun <= size) std::memcpy(parts, logits + first, sizeof parts);
        else
            for (int index = 0; index < kRun; index++) parts[index / 4][index % 4] = logits[std::min(first + index, size - 1)];
        Four peak = parts[0], sum = parts[0];
        for (int part = 1; part < kRun / 4; part++) peak = peak > parts[part] ? peak : parts[part], sum += parts[part];
        *peaks++ = std::isnan(sum[0] + sum[1] + sum[2] + sum[3]) ? NAN : std::max({peak[0], peak[1], peak[2], peak[3]});
    }
}

// A row with the maximum of each of its runs. Loops skip the runs that are too low to matter.
class Peaks {
public:
    explicit Peaks(Logits row) : row_(row), peaks_((row.size + kRun - 1) / kRun) {
        if (row.peaks) std::copy_n(row.peaks, peaks_.size(), peaks_.data());
        else find_peaks(row.values, row.size, peaks_.data());
        for (int run = 0; run < int(peaks_.size()) && !std::isnan(max_); run++)
            if (!(peaks_[run] <= max_)) max_ = peaks_[run], best_ = run * kRun;
        while (best_ + 1 < row.size && row.values[best_] < max_) best_++;
    }

    const Logits& row() const { return row_; }
    const std::vector<float>& runs() const { return peaks_; }
    // If not, the row holds NaN or infinity, or has no token left.
    bool is_finite() const { return std::isfinite(max_); }
    float max() const { return max_; }
    int best_token() const { return row_.token(best_); }

    // Calls visit(token, logit) for each token in one run.
    template <class Visit> void in_run(int run, const Visit& visit) const {
        for (int index = run * kRun; index < std::min((run + 1) * kRun, row_.size); index++)
            visit(row_.token(index), row_.values[index]);
    }

    Picks at_least(float floor) const {
        Picks found;
        for (int run = 0; run < int(peaks_.size()); run++)
            if (peaks_[run] >= floor)
                in_run(run, [&](int token, float logit) {
                    if (logit >= floor) found.emplace_back(token, logit);
                });
        return found;
    }

private:
    Logits row_;
    std::vector<float> peaks_;
    float max_ = -INFINITY;
    int best_ = 0;
};

inline void keep_best(Picks& picks, size_t count) {
    count = std::min(count, picks.size());
    std::partial_sort(picks.begin(), picks.begin() + count, picks.end(),
                      [](Pick first, Pick second) { return first.second > second.second; });
    picks.resize(count);
}

// The best few of these scores, best first, each with its share of their softmax. `max` is the highest.
inline Picks softmax_top(Picks scores, float max, size_t count) {
    float total = 0;
    for (auto& [token, score] : scores) {
        total += score = std::exp(score - max);
        if (token == kOtherTokens) score = 0;
    }
    keep_best(scores, count);
    while (!scores.empty() && scores.back().second == 0) scores.pop_back();
    for (Pick& pick : scores) pick.second /= total;
    return scores;
}

// The log of the sum of exponentials of a row. Its order is fixed, and its terms are as exact as a float's.
inline double log_sum_exp(const float* logits, size_t count) {
    double largest = *std::max_element(logits, logits + count), total = 0;
    for (size_t index = 0; index < count; index++) total += maths::exp<8>(logits[index] - largest);
    return largest + maths::log(total);
}

inline Picks likeliest(Logits row, size_t count) {
    Peaks peaks(row);
    return peaks.is_finite() ? softmax_top(peaks.at_least(peaks.max() - kDraftWindow), peaks.max(), count) : Picks();
}

}  // namespace draftline
