#include "memory.h"

#include <algorithm>
#include <new>

#include "system.h"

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
    mapping_ = os::map(mapped_);
    if (!mapping_) throw std::bad_alloc();
    data_ = static_cast<uint8_t*>(mapping_);
    if (!huge) return;
    data_ = reinterpret_cast<uint8_t*>(round_up(reinterpret_cast<uintptr_t>(mapping_), kHugePage));
    os::prefer_huge_pages(data_, bytes);
}

Region::~Region() { os::unmap(mapping_, mapped_); }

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
