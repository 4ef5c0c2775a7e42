// How slowly each thread works, and so how to share out a job's tasks.
//
// Stealing evens out a job of many tasks. In a job of a few, it leaves a slow thread in the middle of a long task
// when the others finish, and everyone waits for it. With a quota it stops in time, or takes no part.
#pragma once

#include <algorithm>
#include <vector>

namespace draftline {

class Paces {
public:
    // What one thread did in one job.
    struct Effort {
        int tasks = 0;
        float seconds = 0;
    };

    explicit Paces(int threads) : paces_(threads, 1) {}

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
        auto [quickest, slowest] = std::minmax_element(paces_.begin(), paces_.end());
        threshold_ = kSlow * *quickest;
        is_uneven_ = *slowest > threshold_;
    }

    bool is_slow(int thread) const { return paces_[thread] > threshold_; }
    bool needs_quotas(int tasks) const { return is_uneven_ && tasks < kManyTasks * int(paces_.size()); }

    // The counts with which the last thread finishes soonest.
    void share_out(int tasks, std::vector<int>& counts) const {
        float speed = 0;
        for (float pace : paces_) speed += 1 / pace;
        int left = tasks;
        for (size_t thread = 0; thread < paces_.size(); thread++)
            left -= counts[thread] = int(0.999f * float(tasks) / speed / paces_[thread]);
        auto next_end = [&](size_t thread) { return float(counts[thread] + 1) * paces_[thread]; };
        for (; left > 0; left--) {
            size_t soonest = 0;
            for (size_t thread = 1; thread < paces_.size(); thread++)
                if (next_end(thread) < next_end(soonest)) soonest = thread;
            counts[soonest]++;
        }
    }

private:
    static constexpr int kManyTasks = 8;        // for each thread
    static constexpr float kSlow = 1.5f;        // equal cores stay well within this
    static constexpr float kSlowest = 8;        // so that a recovery is soon seen
    static constexpr float kWeight = 1.f / 16;  // of the latest job

    std::vector<float> paces_;
    float threshold_ = kSlow;
    bool is_uneven_ = false;
};

}  // namespace draftline
