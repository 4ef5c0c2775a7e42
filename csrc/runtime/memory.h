// Zeroed anonymous memory, on huge pages where the system has them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>

namespace draftline {

// In a build for AddressSanitizer every buffer is an allocation of its own, with no room to spare.
#if defined(DRAFTLINE_CHECKED_MEMORY)
constexpr bool kCheckedMemory = true;
#else
constexpr bool kCheckedMemory = false;
#endif

constexpr size_t round_up(size_t value, size_t multiple) { return (value + multiple - 1) / multiple * multiple; }

// One mapping, which goes straight back to the system when it is destroyed.
class Region {
public:
    explicit Region(size_t bytes);
    ~Region();
    Region(const Region&) = delete;
    Region& operator=(const Region&) = delete;

    uint8_t* data() const { return data_; }
    size_t size() const { return size_; }

private:
    void* mapping_;
    size_t mapped_, size_;
    uint8_t* data_;
};

// Lays matrices one after another. Small ones then share huge pages.
class Arena {
public:
    // It maps at least `region_bytes` at a time, and only the part that is used becomes resident.
    explicit Arena(size_t region_bytes = size_t{256} << 20) : region_bytes_(kCheckedMemory ? 0 : region_bytes) {}

    std::shared_ptr<uint8_t> allocate(size_t bytes);

private:
    std::mutex mutex_;
    std::shared_ptr<Region> region_;
    size_t region_bytes_, used_ = 0;
};

// Working space that only ever grows, so that a pass allocates nothing once it has been seen.
template <class T> class Scratch {
public:
    // What it held is lost if it has to grow.
    void reserve(size_t count) {
        if (!region_ || region_->size() < count * sizeof(T))
            region_ = std::make_unique<Region>(count * sizeof(T) * (kCheckedMemory ? 2 : 3) / 2 + 1);
    }
    T* data() const { return reinterpret_cast<T*>(region_->data()); }

private:
    std::unique_ptr<Region> region_;
};

}  // namespace draftline
