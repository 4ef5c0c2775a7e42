// What every instruction set's file includes first. All of it has internal linkage, and the kernels
// use no standard templates, so no code built for one instruction set is shared with another.
#pragma once

#include "kernels.h"

#define INLINE inline __attribute__((always_inline))
#define PRAGMA(words) _Pragma(#words)
#if defined(DRAFTLINE_CHECKED_MEMORY)
#define UNROLL   // with a check at each access, unrolled tiles take many minutes to compile
#define UNROLL_BY(count) static_assert(count > 0);
#elif defined(__clang__)
#define UNROLL PRAGMA(unroll)
#define UNROLL_BY(count) PRAGMA(unroll count)
#else
#define UNROLL PRAGMA(GCC unroll 16)
#define UNROLL_BY(count) PRAGMA(GCC unroll count)
#endif
#define FOR_ROWS UNROLL for (int r = 0; r < R; r++)
#define FOR_PANELS UNROLL for (int p = 0; p < P; p++)

namespace draftline {
namespace {

template <class T>
INLINE T read(const void* from) {
    T value;
    __builtin_memcpy(&value, from, sizeof value);
    return value;
}

template <class T>
INLINE void write(void* to, const T& value) {
    __builtin_memcpy(to, &value, sizeof value);
}

// The values are __builtin_prefetch's.
enum Level { kL2 = 2, kL1 = 3 };

// Prefetching never faults, so the address may lie past the end of what `from` points into.
template <Level Into = kL1>
INLINE void fetch(const void* from, size_t bytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + bytes), 0, Into);
}

template <int N>
struct Count {
    static constexpr int value = N;
};

// Calls `visit` with `rows` as a compile-time Count.
template <int N = kTileRows, class Visit>
INLINE void with_rows(int rows, Visit visit) {
    if constexpr (N > 1) {
        if (rows < N) return with_rows<N - 1>(rows, visit);
    }
    visit(Count<N>{});
}

// Two 16-bit numbers, modulo 2^16.
INLINE int32_t halves_of(int first, int second) { return int32_t(uint32_t(first & 0xffff) | uint32_t(second) << 16); }

// Hides a vector from the optimiser. GCC would otherwise load a tile's weights again for each row, or
// reassociate integer sums, hold every product of a block at once, and spill.
template <class Vector>
INLINE Vector pin(Vector value) {
#if defined(__x86_64__)
    asm("" : "+v"(value));
#endif
    return value;
}

INLINE int lesser(int a, int b) { return a < b ? a : b; }
INLINE int greater(int a, int b) { return a > b ? a : b; }

}  // namespace
}  // namespace draftline
