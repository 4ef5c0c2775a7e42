// A persistent pool of threads for the few hundred short parallel loops of a pass.
#pragma once

#include <memory>
#include <mutex>

namespace draftline {

class Pool {
public:
    explicit Pool(int threads);
    ~Pool();

    int threads() const { return threads_; }

    // Held for the length of a pass. In a forked child it also replaces the lost threads.
    std::unique_lock<std::mutex> acquire();

    // Calls body(task, thread) for each task, and returns when all are done. `body` must not throw.
    template <class Body> void run(int tasks, const Body& body) {
        dispatch(tasks, &body,
                 [](const void* context, int task, int thread) { (*static_cast<const Body*>(context))(task, thread); });
    }

private:
    using Call = void (*)(const void* context, int task, int thread);
    struct Workers;

    void dispatch(int tasks, const void* context, Call call);

    int threads_;
    int process_;
    std::mutex mutex_;
    std::unique_ptr<Workers> workers_;
};

}  // namespace draftline
