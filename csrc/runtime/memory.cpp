#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>

namespace draftline {

namespace {
[[maybe_unused]] constexpr size_t kHugePage = size_t{2} << 20;
}  // namespace

#if defined(DRAFTLINE_CHECKED_MEMORY)

// AddressSanitizer guards only what comes from the heap.
Region::Region(size_t bytes) : mapped_(bytes), size_(bytes) {
    mapping_ = data_ = static_cast<uint8_t*>(::operator new(bytes, std::align_val_t{64}));
    std::fill_n(data_, bytes, 0);
}

Region::~Region() { ::operator delete(mapping_, std::align_val_t{64}); }

#else

Region::Region(size_t bytes) : size_(bytes) {
    bool huge = bytes >= kHugePage;
    mapped_ = bytes + (huge ? kHugePage : 0);
    mapping_ = mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (mapping_ == MAP_FAILED) throw std::bad_alloc();
    data_ = static_cast<uint8_t*>(mapping_);
    if (!huge) return;
    data_ = reinterpret_cast<uint8_t*>(round_up(reinterpret_cast<uintptr_t>(mapping_), kHugePage));
#if defined(MADV_HUGEPAGE)
    madvise(data_, bytes, MADV_HUGEPAGE);
#endif
}

Region::~Region() { munmap(mapping_, mapped_); }

#endif

std::shared_ptr<uint8_t> Arena::allocate(size_t bytes) {
    std::lock_guard lock(mutex_);
    bytes = round_up(bytes, 64);
    if (!region_ || used_ + bytes > region_->size()) {
        region_ = std::make_shared<Region>(std::max(bytes, region_bytes_));
        used_ = 0;
    }
    used_ += bytes;
    return {region_, region_->data() + used_ - bytes};
}

}  // namespace draftline
