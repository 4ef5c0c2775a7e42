// The two limits that kernels are judged against: memory bandwidth and fp32 FMA throughput.
// passes.py compiles this for the host. It shares no code with the extension.
#include <sys/mman.h>

#include <chrono>
#include <cstdint>
#include <cstring>
#include <thread>
#include <vector>

namespace {

#if defined(__AVX512F__)
constexpr int kBytes = 64, kChains = 24;
#elif defined(__AVX__)
constexpr int kBytes = 32, kChains = 12;
#elif defined(__aarch64__)
constexpr int kBytes = 16, kChains = 24;
#else
constexpr int kBytes = 16, kChains = 12;
#endif

using Floats = float __attribute__((vector_size(kBytes)));
using Words = uint64_t __attribute__((vector_size(kBytes)));

volatile uint64_t sink;
volatile float factor = 0.5f;

template <class Work>
double seconds_for(int threads, Work work) {
    auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> others;
    for (int thread = 1; thread < threads; thread++) others.emplace_back(work, thread);
    work(0);
    for (auto& other : others) other.join();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

extern "C" char* allocate(size_t bytes) {
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (memory == MAP_FAILED) return nullptr;
#if defined(MADV_HUGEPAGE)
    madvise(memory, bytes, MADV_HUGEPAGE);
#endif
    return static_cast<char*>(std::memset(memory, 1, bytes));
}

// Bytes a second, with each thread reading `streams` runs side by side and prefetching `ahead`
// bytes in front of each into L1 and `far` bytes into L2, where those are not 0.
extern "C" double bandwidth(const char* memory, size_t bytes, int threads, int streams, int ahead, int far) {
    size_t run = bytes / threads / streams / 4096 * 4096 - 1024;
    return double(run * streams * threads) / seconds_for(threads, [=](int thread) {
        Words sum{};
        for (size_t at = 0; at < run; at += 128)
            for (int stream = 0; stream < streams; stream++) {
                const char* from = memory + (thread * streams + stream) * run + at;
                if (far) __builtin_prefetch(from + far, 0, 2), __builtin_prefetch(from + far + 64, 0, 2);
                if (ahead) __builtin_prefetch(from + ahead), __builtin_prefetch(from + ahead + 64);
                for (int i = 0; i < 128; i += kBytes) sum ^= *reinterpret_cast<const Words*>(from + i);
            }
        for (int i = 0; i < kBytes / 8; i++) sink = sum[i];
    });
}

// Floating-point operations a second, on registers alone.
extern "C" double fma_peak(int threads) {
    constexpr int64_t kRounds = 100'000'000;
    return 2.0 * kRounds * kChains * (kBytes / 4) * threads / seconds_for(threads, [](int) {
        Floats chains[kChains], scale = Floats{} + factor;
        for (auto& chain : chains) chain = Floats{} + factor;
        for (int64_t round = 0; round < kRounds; round++) {
#pragma GCC unroll 24
            for (auto& chain : chains) chain = chain * scale + scale;
        }
        for (auto& chain : chains)
            for (int i = 0; i < kBytes / 4; i++) sink = uint64_t(chain[i]);
    });
}
