// All that differs between Linux, macOS and Windows.
#pragma once

#include <cstddef>

namespace draftline::os {

// Zeroed pages, or null. They become resident as they are used.
void* map(size_t bytes);
void unmap(void* start, size_t bytes);
void prefer_huge_pages(void* start, size_t bytes);

// It changes in a forked child.
int process_id();

// Keeps the calling thread from being taken for background work, which is run slowly or on efficiency cores.
void prefer_speed();

// Whether a 64-bit Arm processor has dot product instructions.
bool has_arm_dot_product();

}  // namespace draftline::os
