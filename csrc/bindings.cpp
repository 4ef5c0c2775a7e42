// The extension module. Its types are described in _kernels.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "kernels/dispatch.h"
#include "layers/attention.h"
#include "layers/convolved.h"
#include "layers/delta_net.h"
#include "layers/mlp.h"
#include "layers/moe.h"
#include "layers/per_layer.h"
#include "layers/sum.h"
#include "runtime/model.h"
#include "runtime/require.h"
#include "runtime/self_check.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace draftline;

namespace {

using Array = nb::ndarray<nb::numpy, float>;
using Bytes = nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using States = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Indices = nb::ndarray<const int, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using SequenceTuple = std::tuple<std::shared_ptr<KvCache>, std::vector<int>, std::vector<int>, std::vector<int>,
                                 std::optional<States>, bool, std::optional<Indices>>;

std::vector<int> to_vector(const std::optional<Indices>& indices) {
    return indices ? std::vector<int>(indices->data(), indices->data() + indices->size()) : std::vector<int>();
}

nb::capsule owner_of(std::unique_ptr<float[]>& values) {
    return nb::capsule(values.release(), [](void* data) noexcept { delete[] static_cast<float*>(data); });
}

Array rows_of(std::unique_ptr<float[]>& values, size_t rows, int width, size_t stride) {
    float* data = values.get();
    return Array(data, {rows, size_t(width)}, owner_of(values), {int64_t(stride), 1});
}

void fill(Matrix& matrix, int first, const Bytes& rows, Dtype dtype, int expert) {
    require(rows.shape(1) == matrix.row_bytes(dtype) && rows.shape(0) <= size_t(matrix.outputs()),
            "the rows do not fit the matrix");
    nb::gil_scoped_release released;
    matrix.fill(first, int(rows.shape(0)), rows.data(), dtype, expert);
}

Array read_out(Readout& readout, const States& states, const std::optional<Indices>& bands) {
    require(states.shape(1) == size_t(readout.output().inputs()), "the rows do not fit the matrix");
    std::unique_ptr<float[]> out;
    {
        nb::gil_scoped_release released;
        out = readout.logits(states.data(), states.shape(0), to_vector(bands));
    }
    return rows_of(out, states.shape(0), readout.output().vocab_size(), readout.output().stride());
}

std::tuple<Array, Array, Array> forward(Model& model, std::vector<SequenceTuple> sequences, const std::vector<int>& hidden_layers,
                                        const std::vector<int>& skipped_blocks) {
    std::vector<SequenceInput> batch;
    for (auto& [cache, tokens, parents, logits_indices, states, from_target, bands] : sequences)
        batch.push_back({cache, std::move(tokens), std::move(parents), std::move(logits_indices),
                         states ? StateRows{states->data(), states->shape(0), states->shape(1)} : StateRows{}, from_target,
                         to_vector(bands)});
    Outputs out;
    {
        nb::gil_scoped_release released;
        out = model.forward(batch, hidden_layers, skipped_blocks);
    }
    // A head's one hidden layer is the state for each row's children.
    size_t rows = out.logits_rows, runs = out.logits_stride / kBand, width = model.state_size() ? model.given_state_size() : 0;
    float *hidden = out.hidden.get(), *states = out.states.get();
    return {rows_of(out.logits, rows, model.vocab_size(), out.logits_stride),
            width ? Array(states, {1, rows, width}, owner_of(out.states),
                          {int64_t(rows * out.states_stride), int64_t(out.states_stride), 1})
                  : Array(hidden, {hidden_layers.size(), out.tokens, size_t(model.hidden_size())}, owner_of(out.hidden)),
            rows_of(out.peaks, rows, int(runs), runs)};
}

}  // namespace

NB_MODULE(_kernels, module) {
    // Objects that a daemon thread or a traceback still holds at exit are no leak.
    nb::set_leak_warnings(false);

    module.attr("BAND") = kBand;
    module.attr("PAGE_SLOTS") = kPageSlots;
    module.attr("WINDOW_SLACK") = kWindowSlack;
    module.def("instruction_sets", [] {
        std::vector<std::string> names;
        for (const Kernels* kernels : usable_kernels()) names.push_back(kernels->name);
        return names;
    });

    module.def("agrees_with_portable", [](const std::string& name) { return agrees_with_portable(kernels_named(name)); });

    nb::enum_<Dtype>(module, "Dtype")
        .value("F32", Dtype::f32)
        .value("F16", Dtype::f16)
        .value("BF16", Dtype::bf16)
        .value("BLOCKS", Dtype::blocks);

    nb::enum_<Activation>(module, "Activation").value("silu", Activation::silu).value("gelu_tanh", Activation::gelu_tanh);

    nb::class_<Pool>(module, "Pool").def(nb::init<int>(), "threads"_a);
    nb::class_<Arena>(module, "Arena").def(nb::init<>());

    nb::class_<Matrix>(module, "Matrix")
        .def(
            "__init__",
            [](Matrix* self, Arena& arena, const std::string& kernels, const std::string& format, int outputs, int inputs,
               int experts, const Vector& factors) {
                new (self) Matrix(arena, gemm_named(kernels_named(kernels), format), outputs, inputs, experts, factors);
            },
            "arena"_a, "instruction_set"_a, "format"_a, "outputs"_a, "inputs"_a, "experts"_a = 1, "factors"_a = Vector())
        .def_static(
            "bytes_for",
            [](const std::string& format, int outputs, int inputs, int experts) {
                return Matrix::bytes_for(gemm_named(kPortableKernels, format), outputs, inputs, experts);
            },
            "format"_a, "outputs"_a, "inputs"_a, "experts"_a = 1)
        .def("fill", fill, "first"_a, "rows"_a.noconvert(), "dtype"_a, "expert"_a = 0)
        .def_prop_ro("packed", [](Matrix& matrix) {
            size_t bytes = Matrix::bytes_for(matrix.gemm(), matrix.outputs(), matrix.inputs(), matrix.experts());
            return nb::ndarray<nb::numpy, uint8_t>(matrix.view().planes, {bytes});
        });

    nb::class_<Linear>(module, "Linear").def(nb::init<std::vector<std::shared_ptr<Matrix>>, Vector>(), "segments"_a, "bias"_a);

    nb::class_<Rope>(module, "Rope").def(nb::init<Vector, float>(), "frequencies"_a, "scale"_a);

    nb::class_<Norm>(module, "Norm").def(nb::init<Vector, float>(), "weight"_a, "epsilon"_a);

    nb::class_<Sublayer>(module, "Sublayer");

    nb::class_<Attention, Sublayer>(module, "Attention")
        .def(
            "__init__",
            [](Attention* self, const Linear& qkv, const Linear& output, int heads, int kv_heads, int head_dim, float scale,
               int window, std::shared_ptr<Rope> rope, const Norm& query_norm, const Norm& key_norm, const Norm& value_norm,
               const Vector& sinks, bool gated, bool keys_as_values, int kv_layer, float scale_growth, int scale_period,
               bool bidirectional, bool head_gates, bool window_from_block) {
                new (self) Attention(
                    qkv, output,
                    {heads, kv_heads, head_dim, scale, window, rope, query_norm, key_norm, value_norm, sinks, gated,
                     keys_as_values, kv_layer, scale_growth, scale_period, bidirectional, head_gates, window_from_block});
            },
            "qkv"_a, "output"_a, "heads"_a, "kv_heads"_a, "head_dim"_a, "scale"_a, "window"_a, "rope"_a.none(), "query_norm"_a,
            "key_norm"_a, "value_norm"_a = Norm(), "sinks"_a = Vector(), "gated"_a = false, "keys_as_values"_a = false,
            "kv_layer"_a = -1, "scale_growth"_a = 0, "scale_period"_a = 1, "bidirectional"_a = false, "head_gates"_a = false,
            "window_from_block"_a = false);

    nb::class_<Convolution>(module, "Convolution").def(nb::init<Vector, Vector, int>(), "weights"_a, "bias"_a, "taps"_a);

    nb::class_<ShortConvolution, Sublayer>(module, "ShortConvolution")
        .def(nb::init<Linear, Linear, Convolution>(), "input"_a, "output"_a, "convolution"_a);

    nb::class_<DeltaNet, Sublayer>(module, "DeltaNet")
        .def(
            "__init__",
            [](DeltaNet* self, const Linear& input, const Linear& output, int key_heads, int value_heads, int key_dim,
               int value_dim, bool tiled, const Convolution& convolution, const Vector& rates, const Vector& time_bias,
               const Norm& norm) {
                new (self) DeltaNet(input, output,
                                    {key_heads, value_heads, key_dim, value_dim, tiled, convolution, rates, time_bias, norm});
            },
            "input"_a, "output"_a, "key_heads"_a, "value_heads"_a, "key_dim"_a, "value_dim"_a, "tiled"_a, "convolution"_a,
            "rates"_a, "time_bias"_a, "norm"_a);

    nb::class_<Mlp, Sublayer>(module, "Mlp").def(nb::init<Linear, Linear, Activation>(), "gate_up"_a, "down"_a, "activation"_a);

    nb::class_<Moe::Routing>(module, "Routing")
        .def(nb::init<int, bool, bool, Vector, Vector, Norm>(), "top_k"_a, "sigmoid"_a, "normalises"_a, "selection_bias"_a,
             "scales"_a, "norm"_a);

    nb::class_<Moe::Experts>(module, "Experts")
        .def(nb::init<Linear, Linear, Activation, float, float, Norm>(), "gate_up"_a, "down"_a, "activation"_a, "alpha"_a,
             "limit"_a, "norm"_a);

    nb::class_<Moe, Sublayer>(module, "Moe")
        .def(nb::init<Linear, Moe::Routing, Moe::Experts>(), "router"_a, "routing"_a, "experts"_a);

    nb::class_<PerLayerGate, Sublayer>(module, "PerLayerGate")
        .def(nb::init<Linear, Linear, Activation, int>(), "gate"_a, "output"_a, "activation"_a, "index"_a);

    nb::class_<Block>(module, "Block")
        .def(nb::init<Norm, std::shared_ptr<Sublayer>, Norm, float, float>(), "norm"_a, "sublayer"_a, "post_norm"_a,
             "scale"_a = 1, "residual_scale"_a = 1);

    nb::class_<Sum, Sublayer>(module, "Sum").def(nb::init<std::vector<Block>>(), "terms"_a);

    nb::class_<Convolved, Sublayer>(module, "Convolved")
        .def(nb::init<std::shared_ptr<Sublayer>, Linear, Vector, int>(), "inner"_a, "projection"_a, "base"_a, "taps"_a);

    nb::class_<Layer>(module, "Layer").def(nb::init<Block, std::vector<Block>>(), "mixer"_a, "feed_forward"_a);

    nb::class_<TokenInput>(module, "TokenInput").def(nb::init<std::shared_ptr<Matrix>, float>(), "embedding"_a, "scale"_a);

    nb::class_<ContextInput, TokenInput>(module, "ContextInput").def(nb::init<const TokenInput&>(), "tokens"_a);

    nb::class_<ProjectedInput, TokenInput>(module, "ProjectedInput")
        .def(nb::init<const TokenInput&, Linear, Norm, Norm>(), "tokens"_a, "projection"_a, "embedding_norm"_a, "hidden_norm"_a);

    nb::class_<ConcatenatedInput, TokenInput>(module, "ConcatenatedInput")
        .def(nb::init<const TokenInput&, Norm, Norm, bool>(), "tokens"_a, "embedding_norm"_a, "hidden_norm"_a,
             "norm_before_residual"_a);

    nb::class_<PerLayerInput, TokenInput>(module, "PerLayerInput")
        .def(nb::init<const TokenInput&, std::shared_ptr<Matrix>, Linear, Norm>(), "tokens"_a, "table"_a, "projection"_a,
             "norm"_a);

    nb::class_<OutputStage>(module, "OutputStage")
        .def(
            "__init__",
            [](OutputStage* self, std::shared_ptr<Matrix> matrix, float scale, float cap, const std::optional<Indices>& token_ids,
               int vocab_size, std::optional<Linear> centroids, int top_clusters) {
                new (self) OutputStage(matrix, {scale, cap, to_vector(token_ids), vocab_size, centroids, top_clusters});
            },
            "matrix"_a, "scale"_a = 1, "cap"_a = 0, "token_ids"_a = nb::none(), "vocab_size"_a = 0, "centroids"_a = nb::none(),
            "top_clusters"_a = 0);

    nb::class_<Readout>(module, "Readout")
        .def(
            "__init__",
            [](Readout* self, const std::vector<Linear>& blocks, const OutputStage& output, const std::string& kernels,
               std::shared_ptr<Pool> pool) { new (self) Readout(blocks, output, kernels_named(kernels), std::move(pool)); },
            "blocks"_a, "output"_a, "instruction_set"_a, "pool"_a)
        .def("__call__", read_out, "states"_a, "bands"_a = nb::none());

    nb::class_<Fusion>(module, "Fusion")
        .def(nb::init<std::vector<Norm>, Norm, Linear, Norm>(), "layer_norms"_a, "joint_norm"_a, "projection"_a, "post_norm"_a);

    nb::class_<HeadSpec>(module, "HeadSpec")
        .def(
            "__init__",
            [](HeadSpec* self, std::optional<Fusion> fusion, bool normed_state, std::optional<Linear> projection,
               const Model* target) {
                new (self) HeadSpec{fusion, normed_state, projection, target ? target->cache_layout() : nullptr};
            },
            "fusion"_a = nb::none(), "normed_state"_a = false, "state_projection"_a = nb::none(), "cache_of"_a = nb::none());

    nb::class_<ModelSpec>(module, "ModelSpec")
        .def(nb::init<std::shared_ptr<TokenInput>, std::vector<Layer>, Norm, OutputStage, HeadSpec>(), "input"_a, "layers"_a,
             "final_norm"_a, "output"_a, "head"_a = HeadSpec());

    nb::class_<KvCache>(module, "KvCache")
        .def_prop_ro("length", &KvCache::length)
        .def_prop_ro("pending", &KvCache::pending)
        .def_prop_ro("nbytes", &KvCache::bytes)
        .def_prop_ro("groups",
                     [](const KvCache& cache) {
                         std::vector<std::tuple<int, size_t>> groups;
                         for (const CacheGroup& group : cache.layout().groups)
                             groups.emplace_back(group.window, group.page_bytes());
                         return groups;
                     })
        .def_prop_ro("record_bytes", [](const KvCache& cache) { return cache.layout().record_bytes(); })
        .def_prop_ro("matrix_bytes", [](const KvCache& cache) { return cache.layout().matrix_bytes(); })
        .def_prop_ro("backlog", [](KvCache& cache) { return cache.recurrent().backlog(); })
        .def("allocate", &KvCache::allocate, "length"_a, "backlog"_a)
        .def("buffers",
             [](const KvCache& cache) {
                 std::vector<nb::ndarray<nb::numpy, uint8_t>> arrays;
                 for (Buffer buffer : cache.buffers()) arrays.push_back({buffer.data, {buffer.bytes}, nb::find(cache)});
                 return arrays;
             })
        .def("restorable", &KvCache::restorable, "length"_a)
        .def("fork", &KvCache::fork, "length"_a)
        .def("keep", &KvCache::keep, "path"_a)
        .def("truncate", &KvCache::truncate, "length"_a);

    nb::class_<Model>(module, "Model")
        .def(
            "__init__",
            [](Model* self, const ModelSpec& spec, const std::string& kernels, std::shared_ptr<Pool> pool) {
                new (self) Model(spec, kernels_named(kernels), std::move(pool));
            },
            "spec"_a, "instruction_set"_a, "pool"_a)
        .def("new_cache", &Model::new_cache)
        .def_prop_ro("kv_bytes", &Model::kv_bytes)
        .def("forward", forward, "batch"_a, "hidden_layers"_a, "skipped_blocks"_a = std::vector<int>());
}
