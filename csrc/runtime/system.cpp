#include "system.h"

#if defined(_WIN32)

#define WIN32_LEAN_AND_MEAN
#include <windows.h>

namespace draftline::os {

void* map(size_t bytes) { return VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE); }
void unmap(void* start, size_t) { VirtualFree(start, 0, MEM_RELEASE); }
void prefer_huge_pages(void*, size_t) {}  // they need a privilege that users lack
int process_id() { return int(GetCurrentProcessId()); }
bool has_arm_dot_product() { return false; }

void prefer_speed() {
    // A throttle that is named in the control mask, and not in the state mask, is turned off.
    THREAD_POWER_THROTTLING_STATE state{THREAD_POWER_THROTTLING_CURRENT_VERSION, THREAD_POWER_THROTTLING_EXECUTION_SPEED, 0};
    SetThreadInformation(GetCurrentThread(), ThreadPowerThrottling, &state, sizeof state);
}

}  // namespace draftline::os

#else

#include <sys/mman.h>
#include <unistd.h>
#if defined(__APPLE__)
#include <pthread.h>
#else
#include <sys/auxv.h>
#endif

namespace draftline::os {

void* map(size_t bytes) {
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    return start == MAP_FAILED ? nullptr : start;
}

void unmap(void* start, size_t bytes) { munmap(start, bytes); }
int process_id() { return getpid(); }

#if defined(__APPLE__)
void prefer_huge_pages(void*, size_t) {}
void prefer_speed() { pthread_set_qos_class_self_np(QOS_CLASS_USER_INITIATED, 0); }
bool has_arm_dot_product() { return true; }
#else
void prefer_huge_pages(void* start, size_t bytes) { madvise(start, bytes, MADV_HUGEPAGE); }
void prefer_speed() {}
bool has_arm_dot_product() { return getauxval(AT_HWCAP) & 1 << 20; }  // HWCAP_ASIMDDP
#endif

}  // namespace draftline::os

#endif
