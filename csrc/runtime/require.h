// Argument checks. Every size and index that comes from Python passes one before a kernel sees it.
#pragma once

#include <stdexcept>

namespace draftline {

// Raises ValueError in Python.
inline void require(bool condition, const char* message) {
    if (!condition) throw std::invalid_argument(message);
}

}  // namespace draftline
