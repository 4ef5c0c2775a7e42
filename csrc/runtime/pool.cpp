#include "pool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <condition_variable>
#include <thread>
#include <vector>

#include "paces.h"
#include "require.h"
#include "system.h"

namespace draftline {

namespace {

// Long enough to bridge Python's work between two passes, since waking a thread costs far more.
constexpr auto kSpinTime = std::chrono::milliseconds(2);

// The runs that a worker looks at. If each looked at all, a job would move threads^2 cache lines.
constexpr size_t kNeighbours = 8;

// Threads time one job in this many. It is prime, so that it falls on each kind of job in a layer.
constexpr uint64_t kTimedJobs = 17;

constexpr int kNoQuota = INT_MAX;

// One turn of a spin. Now and then it offers the core to others, and returns true.
bool relax(unsigned& turns) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
    if (++turns % 1024) return false;
    std::this_thread::yield();
    return true;
}

}  // namespace

// Each thread starts on its own run of tasks, so that it reads one stream of weights, and then takes
// from its neighbours' runs, and the caller from all. The caller waits only for workers that joined the job: one that is asleep
// or has lost its core holds nothing up.
struct Pool::Workers {
    struct alignas(128) Share {
        std::atomic<int> next{0};
        int end = 0, quota = kNoQuota;
    };

    std::vector<Share> shares;
    std::vector<Paces::Effort> efforts;
    std::vector<int> counts;
    Paces paces;
    std::vector<std::thread> handles;
    std::mutex mutex;
    std::condition_variable wake;

    alignas(128) std::atomic<uint64_t> job{0};  // odd while a job is open
    const void* context = nullptr;
    Call call = nullptr;
    bool is_timed = false;
    std::atomic<bool> stopping{false};
    alignas(128) std::atomic<int> joined{0};  // apart from what idle workers spin on
    std::atomic<int> asleep{0};

    explicit Workers(int threads) : shares(threads), efforts(threads), counts(threads), paces(threads) {
        try {
            for (int thread = 1; thread < threads; thread++) handles.emplace_back([this, thread] { serve(thread); });
        } catch (...) {
            stop();
            throw;
        }
    }

    ~Workers() { stop(); }

    void stop() {
        stopping = true;
        wake_all();
        for (auto& worker : handles) worker.join();
    }

    void wake_all() {
        std::lock_guard lock(mutex);
        wake.notify_all();
    }

    // Returns how many tasks it did.
    int take_tasks(int thread, int quota) {
        int done = 0;
        for (size_t i = 0; i < (thread ? std::min(shares.size(), kNeighbours) : shares.size()); i++) {
            Share& share = shares[(thread + i) % shares.size()];
            while (done < quota && share.next.load(std::memory_order_relaxed) < share.end) {
                int task = share.next.fetch_add(1, std::memory_order_relaxed);
                if (task < share.end) call(context, task, thread), done++;
            }
        }
        return done;
    }

    void work(int thread) {
        if (!is_timed) return void(take_tasks(thread, shares[thread].quota));
        auto start = std::chrono::steady_clock::now();
        if (int done = take_tasks(thread, shares[thread].quota))
            efforts[thread] = {done, std::chrono::duration<float>(std::chrono::steady_clock::now() - start).count()};
    }

    void await_workers() {
        for (unsigned turns = 0; joined;) relax(turns);
    }

    // A caller with a quota leaves the rest to the workers, but they may be asleep.
    void take_leftovers() {
        for (unsigned turns = 0; !joined && turns < 64;) relax(turns);
        await_workers();
        take_tasks(0, kNoQuota);
    }

    void await_change(uint64_t seen) {
        auto changed = [&] { return job != seen || stopping; };
        std::chrono::steady_clock::time_point deadline{};
        for (unsigned turns = 0; !changed();) {
            if (!relax(turns)) continue;
            auto now = std::chrono::steady_clock::now();
            if (deadline == decltype(deadline){}) deadline = now + kSpinTime;
            if (now < deadline) continue;
            std::unique_lock lock(mutex);
            asleep++;
            wake.wait(lock, changed);
            asleep--;
        }
    }

    void serve(int thread) {
        os::prefer_speed();
        for (uint64_t seen = 0; !stopping;) {
            await_change(seen);
            seen = job;
            if (seen % 2 == 0) continue;
            joined++;
            if (job == seen) work(thread);
            joined--;
        }
    }
};

Pool::Pool(int threads) : threads_(threads), process_(os::process_id()) {
    require(threads >= 1 && threads <= 1024, "threads must be from 1 to 1024");
    workers_ = std::make_unique<Workers>(threads);
}

// A forked child has the workers' memory but not their threads, so there they are abandoned, not joined.
Pool::~Pool() {
    if (process_ != os::process_id()) (void)workers_.release();
}

std::unique_lock<std::mutex> Pool::acquire() {
    [[maybe_unused]] thread_local bool is_known = (os::prefer_speed(), true);
    std::unique_lock lock(mutex_);
    if (process_ != os::process_id()) {
        (void)workers_.release();
        workers_ = std::make_unique<Workers>(threads_);
        process_ = os::process_id();
    }
    return lock;
}

void Pool::dispatch(int tasks, const void* context, Call call) {
    if (tasks == 1 || threads_ == 1) {
        for (int task = 0; task < tasks; task++) call(context, task, 0);
        return;
    }
    Workers& workers = *workers_;
    auto boundary = [&](int thread) { return int((int64_t{tasks} * thread + threads_ - 1) / threads_); };
    bool has_quotas = workers.paces.needs_quotas(tasks);
    if (has_quotas) workers.paces.share_out(tasks, workers.counts);
    for (int thread = 0, start = 0; thread < threads_; thread++) {
        Workers::Share& share = workers.shares[thread];
        share.next.store(start, std::memory_order_relaxed);
        share.end = start = has_quotas ? start + workers.counts[thread] : boundary(thread + 1);
        share.quota = has_quotas && workers.paces.is_slow(thread) ? workers.counts[thread] : kNoQuota;
    }
    workers.context = context;
    workers.call = call;
    workers.is_timed = workers.job % kTimedJobs == 0;
    workers.job++;
    if (workers.asleep) workers.wake_all();
    workers.work(0);
    if (workers.shares[0].quota != kNoQuota) workers.take_leftovers();
    workers.job++;
    workers.await_workers();
    if (!workers.is_timed) return;
    workers.paces.record(workers.efforts);
    std::fill(workers.efforts.begin(), workers.efforts.end(), Paces::Effort{});
}

}  // namespace draftline
