// The table of kernels that each instruction set fills in, and the data layouts they share.
//
// Kernel files are compiled with different target flags, so this header holds plain data only:
// an inline function here could be emitted with AVX2 and then linked into the portable path.
#pragma once

#include <cstddef>
#include <cstdint>

namespace draftline {

enum class Format { f32, f16, bf16, int8, int4, w8a8 };   // the integer formats come last
enum class Activation { silu, gelu_tanh };

// Weights lie in panels of kPanel outputs, interleaved along the input. Each vector lane owns one
// output and sums its inputs first to last, so a result cannot depend on the other rows.
constexpr int kPanel = 16;
// Outputs are padded to a multiple of kBand, which every instruction set's tile divides.
constexpr int kBand = 2 * kPanel;
// Inputs are padded to a multiple of kBlock. The integer formats have one scale for each block.
constexpr int kBlock = 32;
// The tallest tile of queries. On AVX2, 6 rows x 2 vectors of sums, 2 of keys and 1 of a query fill
// 15 of the 16 registers.
constexpr int kTileRows = 6;
// The KV cache grows by pages of this many slots.
constexpr int kPageSlots = 64;

// A block is cut into kPlanes slices along its inputs, and each slice goes to its own plane of the
// matrix. A core then reads four sequential streams, which keeps more loads in flight than one and
// raises its bandwidth by 10 to 20% on Zen 3.
constexpr int kPlanes = 4;
constexpr int kSlice = kBlock / kPlanes;

// Bytes in a slice, by Format. f32 and f16 are [kSlice][kPanel]; for bf16 see lanes.h.
constexpr size_t kSliceBytes[] = {512, 256, 256, 128, 64, 128};
// Two neighbouring inputs for each output.
using Int8Slice = int8_t[kSlice / 2][kPanel][2];
// Four for each output, as weight + 128.
using W8a8Slice = uint8_t[kSlice / 4][kPanel][4];
// The same as weight + 8. Outputs 0-7 are the low nibbles and 8-15 the high.
using Int4Slice = uint8_t[kSlice / 4][kPanel / 2][4];

// AVX2 sums each half of a block in 16 bits: one half has the first two of every four inputs, and
// the other the last two. For w8a8, weights and inputs are both scaled so that a half's Euclidean
// length is at most this. Rounding 16 values adds at most 2, and by Cauchy-Schwarz the sum is then
// within 181^2 = 32761.
constexpr float kLongestHalf = 179;

// One block of an input row, as int4 and w8a8 read it. A float follows a row's last block,
// and an input is value * step * that float. Each instruction set reads one form of step and offset.
struct InputBlock {
    int8_t values[kBlock];
    float step;                // a whole number
    int32_t offset;            // cancels what was added to the weights
    int16_t half_steps[2];     // the step, twice
    int16_t half_offsets[2];   // each half's share of the offset, modulo 2^16
};

// The order of the blocks is up to the kernels that packed them.
struct MatrixView {
    Format format;
    int inputs;   // a multiple of kBlock
    size_t plane_bytes;
    uint8_t* planes;    // [kPlanes][block] slices
    uint16_t* scales;   // [block][kPanel] f16, for the integer formats
};

// Rows as `prepare` leaves them for one weight format.
struct Inputs {
    int rows;
    size_t stride;   // bytes
    uint8_t* data;
};

// Where one head of one layer lies in each page of a cache. Keys are f16 panels whose outputs are
// slots, [kPageSlots / kPanel][dim][kPanel]. Values follow them, [kPageSlots][padded_dim].
struct HeadView {
    uint16_t* const* pages;
    size_t offset;
    int dim;
    int padded_dim;
};

// The slots that one row attends to, in order of position: position p is in slot p below
// `straight`, and in slot branch[p - straight] from there on.
struct Lineage {
    int slot;
    int position;
    int straight;
    const int* branch;
};

struct Query {
    const Lineage* lineage;
    const float* vector;   // [dim], already scaled
    float* out;            // [dim]
};

struct Kernels {
    const char* name;

    // Packs `outputs` (at most kPanel) rows of `width` f32, f16 or bf16 weights into one panel.
    // The panels of a band must be packed in order.
    void (*pack)(const MatrixView&, int panel, const void* source, Format source_format,
                 int outputs, int width);
    // Reads the first `width` weights of one output back.
    void (*unpack)(const MatrixView&, int output, float* out, int width);

    // Converts one row of `width` values into what `multiply` reads.
    void (*prepare)(const MatrixView&, const float* row, int width, uint8_t* out);
    // out[row][output] for all rows and the outputs of bands [first, last).
    void (*multiply)(const MatrixView&, int first, int last, const Inputs&, float* out,
                     size_t out_stride);

    void (*add)(float* sum, const float* term, int width);
    void (*rms_norm)(const float* row, const float* weight, float epsilon, float* out, int width);
    void (*scale)(float* row, float factor, int width);
    // gate = activation(gate) * up
    void (*activate)(Activation, float* gate, const float* up, int width);
    // Turns the pairs (i, i + pairs) of a head.
    void (*rotate)(float* head, const float* cos, const float* sin, int pairs);

    void (*store_kv)(const HeadView&, int slot, const float* key, const float* value);
    // Attends up to kTileRows queries to one head. `window` is 0 for none. `scratch` holds
    // kTileRows * (padded_dim + slots) floats, with slots rounded up to whole pages.
    void (*attend)(const HeadView&, const Query*, int count, int window, float* scratch);
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;
extern const Kernels kAvx512AmdKernels;
extern const Kernels kAvx512BwKernels;
extern const Kernels kNeonKernels;

}  // namespace draftline
