// The elementary functions, and the pool with a slow thread.
#pragma once

#include <atomic>
#include <cmath>
#include <cstdio>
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

// Plays one job, in which whichever thread is free first takes the next task, and returns its duration.
inline float simulated_job(Paces& paces, const std::vector<float>& costs, int tasks) {
    std::vector<Paces::Effort> efforts(costs.size());
    for (int task = 0; task < tasks; task++) {
        int next = -1;
        for (int thread = 0; thread < int(costs.size()); thread++)
            if (efforts[thread].tasks < paces.quota(thread, tasks) &&
                (next < 0 || efforts[thread].seconds < efforts[next].seconds))
                next = thread;
        efforts[next].tasks++, efforts[next].seconds += costs[next];
    }
    paces.record(efforts);
    float duration = 0;
    for (auto effort : efforts) duration = std::max(duration, effort.seconds);
    return duration;
}

inline void test_that_a_slow_thread_holds_up_no_job() {
    for (float slowness : {2.f, 3.f, 5.f}) {
        std::vector<float> costs{1, slowness, 1, 1}, equal(4, 1);
        Paces paces(4);
        expect(simulated_job(paces, costs, 4) == slowness, "at first everyone waits for it", slowness);
        for (int job = 0; job < 200; job++) simulated_job(paces, costs, 100);
        for (int tasks = 2; tasks < 32; tasks++)
            expect(simulated_job(paces, costs, tasks) <= float((tasks + 2) / 3),
                   "a job of few tasks is no slower than without it", tasks);
        expect(simulated_job(paces, costs, 600) < 1.03f * 600 / (3 + 1 / slowness), "a long job gains by it", slowness);
        for (int job = 0; job < 200; job++) simulated_job(paces, equal, 100);
        expect(simulated_job(paces, equal, 4) == 1, "it is seen to recover", slowness);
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
    test_that_a_slow_thread_holds_up_no_job();
    test_that_each_task_runs_once_beside_a_slow_thread();
    return failures;
}

}  // namespace draftline::runtime_tests
