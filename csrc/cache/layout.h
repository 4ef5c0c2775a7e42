// What each layer keeps for a sequence, and where.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <vector>

#include "kernels/kernels.h"
#include "runtime/memory.h"

namespace draftline {

// The keys and values of one layer.
struct KvShape {
    int heads = 0, dim = 0;

    int padded_dim() const { return int(round_up(dim, kPanel)); }
    size_t head_size() const { return size_t(kPageSlots) * (dim + padded_dim()); }  // f16 values in a page
    bool operator==(const KvShape& other) const { return heads == other.heads && dim == other.dim; }
};

// A record of each recent token's inputs, and matrices that sum up all tokens. Sizes are in floats.
struct RecurrentShape {
    int record = 0;
    int taps = 0;  // the records that a token reads, its own among them
    size_t matrices = 0;

    bool operator==(const RecurrentShape& other) const {
        return record == other.record && taps == other.taps && matrices == other.matrices;
    }
};

struct StateShape {
    KvShape kv{};
    RecurrentShape recurrent{};
    bool shares_kv = false;  // it reads an earlier layer's
    int window = 0;          // or 0, if the keys and values of every token are kept

    bool is_stored() const { return kv.heads || recurrent.record; }
    bool is_mixer() const { return is_stored() || shares_kv; }
    bool operator==(const StateShape& other) const {
        return kv == other.kv && recurrent == other.recurrent && window == other.window;
    }
};

// The attention layers that have the same window. A page holds kPageSlots slots of each one's heads in turn.
struct CacheGroup {
    int window = 0;
    size_t page_size = 0;  // in f16 values

    size_t page_bytes() const { return page_size * sizeof(uint16_t); }
};

struct PagePlace {
    size_t group, offset;
};

// Records and matrices hold each layer's part in turn. Each list of offsets ends with the whole size.
struct CacheLayout {
    std::vector<StateShape> layers;
    std::vector<CacheGroup> groups{{}};  // the first has no window, and may have no layers
    std::vector<PagePlace> places;       // of each layer
    std::vector<size_t> record_offsets{0}, matrix_offsets{0};
    int taps = 0;

    void add(StateShape shape) {
        layers.push_back(shape);
        size_t group = 0;
        while (group < groups.size() && groups[group].window != shape.window) group++;
        if (group == groups.size()) groups.push_back({shape.window});
        places.push_back({group, groups[group].page_size});
        groups[group].page_size += shape.kv.heads * shape.kv.head_size();
        record_offsets.push_back(record_offsets.back() + shape.recurrent.record);
        matrix_offsets.push_back(matrix_offsets.back() + shape.recurrent.matrices);
        taps = std::max(taps, shape.recurrent.taps);
    }

    bool is_recurrent() const { return taps > 0; }
    size_t record_bytes() const { return record_offsets.back() * sizeof(float); }
    size_t matrix_bytes() const { return matrix_offsets.back() * sizeof(float); }
};

struct Buffer {
    void* data;
    size_t bytes;
};

// Counts the bytes that a model's caches hold, each once however many of them share it.
using Meter = std::shared_ptr<std::atomic<size_t>>;

// Takes over `owned`, which counts as `bytes` for as long as it lives.
template <class T, class Deleter>
std::shared_ptr<T> metered(std::unique_ptr<T, Deleter> owned, size_t bytes, const Meter& meter) {
    *meter += bytes;
    return {owned.release(), [meter, bytes](auto* dead) {
                *meter -= bytes;
                Deleter()(dead);
            }};
}

}  // namespace draftline
