// The table of kernels that each instruction set fills in, and the data layouts they share.
//
// Kernel files are compiled with different target flags, so this header holds plain data only:
// an inline function here could be emitted with AVX2 and then linked into the portable path.
#pragma once

#include <cstddef>
#include <cstdint>

namespace draftline {

// Of weights as a checkpoint stores them. `blocks` are those of the matrix's own GGUF type.
enum class Dtype { f32, f16, bf16, blocks };
enum class Activation { silu, gelu_tanh, sigmoid };

// Weights lie in panels of kPanel outputs, interleaved along the input. Each vector lane owns one
// output and sums its inputs first to last, so a result cannot depend on the other rows.
constexpr int kPanel = 16;
// Outputs are padded to a multiple of kBand, which every instruction set's tile divides.
constexpr int kBand = 2 * kPanel;
// Inputs are padded to a multiple of kBlock. The integer formats have one scale for each block.
constexpr int kBlock = 32;
// GGUF's K-quants pack this many inputs together. Inputs are padded to whole spans too.
constexpr int kLongestSpan = 256;
// On AVX2, 6 rows x 2 vectors of sums, 2 of weights or keys and 1 of an input fill 15 of the 16 registers.
constexpr int kTileRows = 6;
// From this many rows a product expands its weights once for all of them, two bands at a time.
constexpr int kManyRows = 24;
// The most rows that pass over the weights together. Their activations should fit in L2.
constexpr int kHeldRows = 96;
// The most queries that share one read of a head's keys and values. Their scores should fit in L2.
constexpr int kSharedQueries = 2 * kTileRows;
// The KV cache grows by pages of this many slots.
constexpr int kPageSlots = 64;

// A block is cut into kPlanes slices along its inputs, and each slice goes to its own plane of the
// matrix. A core then reads four sequential streams, which keeps more loads in flight than one and
// raises its bandwidth by 10 to 20% on Zen 3. A format under 8 bits has a plane for each bit.
constexpr int kPlanes = 4;
constexpr int kSlice = kBlock / kPlanes;

// The order of the blocks is up to the kernels that packed them.
struct MatrixView {
    int inputs;  // whole spans
    size_t plane_bytes;
    uint8_t* planes;  // [plane][block] slices
    uint8_t* scales;  // for each span of each panel, in the integer formats
};

// Rows of activations, as `prepare` leaves them: [stripe][row], where a stripe is 128 or 256 inputs. So
// one pointer serves a tile's rows.
struct Inputs {
    int rows;
    size_t row_stride, stripe_stride;  // bytes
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

// The slots that one token attends to, in order of position: position p is in slot p below
// `straight`, and in slot branch[p - straight] from there on.
struct SlotPath {
    int slot;
    int position;
    int straight;
    const int* branch;
};

struct Query {
    const SlotPath* path;
    const float* vector;  // [dim], already scaled
    float* out;           // [dim]
    float sink;           // a score that joins the softmax and has no value, or minus infinity
};

// One token's step of one head of a delta net. A state is [value_dim / kPanel][key_dim][kPanel].
struct DeltaStep {
    const float* from;
    float* to;  // may be `from`
    const float *query, *key, *value;
    float decay, beta;
    int key_dim, value_dim;
    float* out;  // [value_dim]
};

// Matrix multiplication for one instruction set, one weight format and the activation format that
// goes with it. A matrix is bound to one at load.
struct Gemm {
    const char* format;
    int span;  // inputs
    int planes;
    size_t slice_bytes;   // of a panel's block, in each plane
    size_t scale_bytes;   // of a panel's span
    size_t stored_bytes;  // of one output's span in a GGUF file, or 0 if it is no type of GGUF's
    int activation_bits;
    int stripe;           // inputs
    size_t stripe_bytes;  // of one row's activations. A row has one stripe to spare, for a scale

    // Packs `outputs` (at most kPanel) rows of `width` floats into one panel, or is null.
    // The panels of a band must be packed in order.
    void (*pack)(const MatrixView&, int panel, const void* source, Dtype, int outputs, int width);
    // The same from rows of GGUF blocks, whose values it keeps exactly.
    void (*repack)(const MatrixView&, int panel, const uint8_t* source, int outputs);
    // Reads the first `width` weights of one output back.
    void (*unpack)(const MatrixView&, int output, float* out, int width);

    // Converts one row of `width` values, padded with zeros to `padded`, into what `multiply` reads.
    // Weight formats that have the same function here can share its result.
    void (*prepare)(const float* row, int width, int padded, uint8_t* out, size_t stripe_stride);
    // out[row][output] for all rows and the outputs of bands [first, last).
    void (*multiply)(const MatrixView&, int first, int last, const Inputs&, float* out, size_t out_stride);
};

struct Kernels {
    const char* name;

    // One for each row of quant/formats.h.
    const Gemm* gemms;
    int formats;

    void (*add)(float* sum, const float* term, int width);
    void (*rms_norm)(const float* row, const float* weight, float epsilon, float* out, int width);
    void (*scale)(float* row, float factor, int width);
    // sum += first * second
    void (*multiply_add)(float* sum, const float* first, const float* second, int width);
    // gate = activation(gate) * up, where a null `up` is 1
    void (*activate)(Activation, float* gate, const float* up, int width);
    // gpt-oss's form: gate = gate * sigmoid(alpha * gate) * (up + 1), with both held to `limit` first
    void (*clamped_swiglu)(float* gate, const float* up, float alpha, float limit, int width);
    // row = cap * tanh(row / cap)
    void (*soft_cap)(float* row, float cap, int width);
    // RoPE: rotates the pairs (i, i + pairs) of a head.
    void (*rotate)(float* head, const float* cos, const float* sin, int pairs);

    void (*store_kv)(const HeadView&, int slot, const float* key, const float* value);
    // Attends up to kSharedQueries queries to one head. `window` is 0 for none. `scratch` holds
    // kSharedQueries * (padded_dim + slots) floats, with slots rounded up to whole pages.
    void (*attend)(const HeadView&, const Query*, int count, int window, float* scratch);
    void (*delta_rule)(const DeltaStep*, int count);
};

extern const Kernels kPortableKernels, kNeonKernels, kAvx2Kernels, kAvxVnniKernels;
extern const Kernels kAvx512BwKernels, kAvx512VnniKernels, kAvx512AmdKernels;

}  // namespace draftline
