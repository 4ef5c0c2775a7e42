// The one kernel body, compiled once for each instruction set.
// The including file defines Lanes, Int8Dot, ByteDot, the shapes of its tiles and kFetchThroughL2.

#include "attention.h"
#include "multiply.h"
#include "pack.h"
#include "prepare.h"
#include "rowwise.h"

constexpr Kernels kernel_table(const char* name) {
    return {name, pack, unpack, prepare, multiply, add, rms_norm, scale, activate, rotate, store_kv, attend};
}
