// The elementary functions, and the pool with a slow thread.
#pragma once

#include <atomic>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>
#include <vector>

#include "runtime/maths.h"
#include "runtime/paces.h"
#include "runtime/pool.h"

namespace draftline::runtime_tests {

inline int failures = 0;

inline void expect(bool holds, const char* what, double detail) {
    if (!holds && failures++ < 20) std::printf("FAILED: %s (%g)\n", what, detail);
}

inline void test_maths_against_the_system() {
    std::mt19937 generator;
    auto near = [](double found, double wanted, double error) { return std::abs(found - wanted) <= error * std::abs(wanted); };
    for (int trial = 0; trial < 20000; trial++) {
        double unit = std::uniform_real_distribution(-1.0, 1.0)(generator), x = unit * (trial % 2 ? 699 : 2);
        expect(near(maths::exp(x), std::exp(x), 1e-15), "exp", x);
        expect(near(maths::exp<8>(x), std::exp(x), 1e-9), "exp for floats", x);
        double positive = std::exp(x), angle = unit * (trial % 2 ? 1e7 : 7);
        expect(near(maths::log(positive), std::log(positive), 1e-15), "log", positive);
        expect(near(maths::log1p(positive), std::log1p(positive), 1e-15), "log1p", positive);
        auto [cos, sin] = maths::cos_and_sin(angle);
        expect(std::abs(cos - std::cos(angle)) + std::abs(sin - std::sin(angle)) < 1e-15, "cos and sin", angle);
    }
    expect(maths::exp(0) == 1 && maths::exp(-INFINITY) == 0 && maths::exp(800) == INFINITY, "the ends of exp", 0);
    expect(maths::log(1) == 0 && maths::log(0) == -INFINITY && maths::log(INFINITY) == INFINITY, "the ends of log", 0);
    expect(std::isnan(maths::exp(NAN)) && std::isnan(maths::log(NAN)) && std::isnan(maths::log(-1)), "NaN", 0);
}

// Plays one job, and returns its duration. With no quotas, whichever thread is free first takes the next task.
inline float simulated_job(Paces& paces, const std::vector<float>& costs, int tasks) {
    std::vector<int> counts(costs.size());
    auto seconds = [&](size_t thread) { return float(counts[thread]) * costs[thread]; };
    if (paces.needs_quotas(tasks)) paces.share_out(tasks, counts);
    for (int task = 0; task < tasks && !paces.needs_quotas(tasks); task++) {
        size_t next = 0;
        for (size_t thread = 1; thread < costs.size(); thread++)
            if (seconds(thread) < seconds(next)) next = thread;
        counts[next]++;
    }
    expect(std::accumulate(counts.begin(), counts.end(), 0) == tasks, "every task is shared out", tasks);
    std::vector<Paces::Effort> efforts;
    float duration = 0;
    for (size_t thread = 0; thread < costs.size(); thread++) {
        efforts.push_back({counts[thread], seconds(thread)});
        duration = std::max(duration, seconds(thread));
    }
    paces.record(efforts);
    return duration;
}

inline void test_that_slow_threads_hold_up_no_job() {
    for (auto [fast, slow] : {std::pair{3, 1}, {2, 8}, {6, 8}, {8, 16}})
        for (float slowness : {1.8f, 3.3f, 5.1f}) {
            int threads = fast + slow;
            std::vector<float> equal(threads, 1), costs = equal;
            std::fill(costs.begin() + fast, costs.end(), slowness);
            Paces paces(threads);
            expect(simulated_job(paces, costs, threads) == slowness, "at first everyone waits for them", slowness);
            for (int job = 0; job < 200; job++) simulated_job(paces, costs, 30 * threads);
            for (int tasks = 2; tasks < 8 * threads; tasks++) {
                Paces unaware(threads), aware = paces;
                float duration = simulated_job(aware, costs, tasks) / 1.01f;
                expect(duration <= float((tasks + fast - 1) / fast), "a job is no slower than without them", tasks);
                expect(duration <= simulated_job(unaware, costs, tasks), "nor than with stealing alone", tasks);
            }
            for (int job = 0; job < 200; job++) simulated_job(paces, equal, 30 * threads);
            expect(!paces.needs_quotas(threads), "they are seen to recover", slowness);
        }
}

inline void test_that_each_task_runs_once_beside_a_slow_thread() {
    for (int slow : {0, 1}) {
        Pool pool(2);
        auto lock = pool.acquire();
        for (int job = 0; job < 1500; job++) {
            std::vector<std::atomic<int>> runs(job % 41);
            pool.run(int(runs.size()), [&](int task, int thread) {
                for (volatile int turn = 0; turn < (thread == slow ? 2000 : 400);) turn = turn + 1;
                runs[task]++;
            });
            for (auto& count : runs) expect(count == 1, "a task runs once", job);
        }
    }
}

// Returns how many checks failed.
inline int run() {
    test_maths_against_the_system();
    test_that_slow_threads_hold_up_no_job();
    test_that_each_task_runs_once_beside_a_slow_thread();
    return failures;
}

}  // namespace draftline::runtime_tests
