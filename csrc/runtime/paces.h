// How slowly each thread works, and so how many of a job's tasks a slow one may take.
//
// Stealing evens out a job of many tasks. In a job of a few, it leaves a slow thread in the middle of a long task
// when the others finish, and everyone waits for it. With a quota it stops in time, or takes no part.
#pragma once

#include <algorithm>
#include <climits>
#include <vector>

namespace draftline {

class Paces {
public:
    // What one thread did in one job.
    struct Effort {
        int tasks = 0;
        float seconds = 0;
    };

    static constexpr int kNoQuota = INT_MAX;

    explicit Paces(int threads) : paces_(threads, 1), shares_(threads, 1) {}

    // Jobs differ, so a thread is compared with the others in the same one. One that lost its core for a while
    // is an outlier, and is clamped.
    void record(const std::vector<Effort>& efforts) {
        float speeds = 0, workers = 0;
        for (Effort effort : efforts)
            if (effort.tasks && effort.seconds > 0) speeds += float(effort.tasks) / effort.seconds, workers++;
        if (workers < 2) return;
        for (size_t thread = 0; thread < paces_.size(); thread++) {
            if (!efforts[thread].tasks) continue;
            float pace = efforts[thread].seconds / float(efforts[thread].tasks) * speeds / workers;
            paces_[thread] += (std::clamp(pace, paces_[thread] / 2, paces_[thread] * 2) - paces_[thread]) * kWeight;
            paces_[thread] = std::clamp(paces_[thread], 1 / kSlowest, kSlowest);
        }
        float quickest = *std::min_element(paces_.begin(), paces_.end()), total = 0;
        for (float pace : paces_) total += 1 / pace;
        for (size_t thread = 0; thread < paces_.size(); thread++)
            shares_[thread] = paces_[thread] > kSlow * quickest ? 1 / paces_[thread] / total : 1;
    }

    int quota(int thread, int tasks) const {
        bool is_limited = shares_[thread] < 1 && tasks < kManyTasks * int(shares_.size());
        return is_limited ? int(shares_[thread] * float(tasks)) : kNoQuota;
    }

private:
    static constexpr int kManyTasks = 8;        // for each thread
    static constexpr float kSlow = 1.5f;        // equal cores stay well within this
    static constexpr float kSlowest = 8;        // so that a recovery is soon seen
    static constexpr float kWeight = 1.f / 16;  // of the latest job

    std::vector<float> paces_, shares_;
};

}  // namespace draftline
