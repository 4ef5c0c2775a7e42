// What every instruction set's file includes first. All of it has internal linkage, and the kernels
// call no standard templates, so no code built for one instruction set is shared with another.
#pragma once

#include <utility>

#include "kernels.h"

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define PRAGMA(words) _Pragma(#words)
#if defined(DRAFTLINE_CHECKED_MEMORY)
#define UNROLL  // with a check at each access, unrolled tiles take many minutes to compile
#define UNROLL_BY(count)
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

template <class T> INLINE T read(const void* from) {
    T value;
    __builtin_memcpy(&value, from, sizeof value);
    return value;
}

template <class T> INLINE void write(void* to, const T& value) { __builtin_memcpy(to, &value, sizeof value); }

// The values are __builtin_prefetch's.
enum Level { kL2 = 2, kL1 = 3 };

// Prefetching never faults, so the address may lie past the end of what `from` points into.
template <Level Into = kL1> INLINE void fetch(const void* from, size_t bytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + bytes), 0, Into);
}

template <int N> struct Count {
    static constexpr int value = N;
};

// Calls `visit` with each Count of kUpTo<N>.
template <class Visit, int... Each> INLINE void for_counts(std::integer_sequence<int, Each...>, const Visit& visit) {
    (visit(Count<Each>{}), ...);
}

template <int N> constexpr std::make_integer_sequence<int, N> kUpTo{};

// Calls `visit` with `rows` as a compile-time Count.
template <int N = kTileRows, class Visit> INLINE void with_rows(int rows, Visit visit) {
    if constexpr (N > 1) {
        if (rows < N) return with_rows<N - 1>(rows, visit);
    }
    visit(Count<N>{});
}

// Two 16-bit numbers, modulo 2^16.
INLINE int32_t halves_of(int first, int second) { return int32_t(uint32_t(first & 0xffff) | uint32_t(second) << 16); }

// Keeps the optimiser from deriving other values from this one, each of which would take a register.
template <class Scalar> INLINE void hide(Scalar& value) { asm("" : "+r"(value)); }

constexpr int lesser(int a, int b) { return a < b ? a : b; }
constexpr int greater(int a, int b) { return a > b ? a : b; }

}  // namespace
}  // namespace draftline
