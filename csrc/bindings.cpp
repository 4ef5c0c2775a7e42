// The extension module. Its types are described in _kernels.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "dispatch.h"
#include "model.h"
#include "require.h"
#include "trial.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace draftline;

namespace {

using Array = nb::ndarray<nb::numpy, float>;
using Bytes = nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using States = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using RowsTuple =
    std::tuple<std::shared_ptr<Cache>, std::vector<int>, std::vector<int>, std::vector<int>, std::optional<States>>;

const Kernels& kernels_named(const std::string& name) {
    for (const Kernels* kernels : usable_kernels())
        if (name == kernels->name) return *kernels;
    throw std::invalid_argument("this processor has no such kernels");
}

nb::capsule owner_of(std::unique_ptr<float[]>& values) {
    return nb::capsule(values.release(), [](void* data) noexcept { delete[] static_cast<float*>(data); });
}

void fill(Matrix& matrix, int first, const Bytes& rows, Format format) {
    require(format == Format::f32 || format == Format::f16 || format == Format::bf16,
            "weights must come as f32, f16 or bf16");
    require(rows.shape(1) == size_t(matrix.inputs()) * (format == Format::f32 ? 4 : 2) &&
                rows.shape(0) <= size_t(matrix.outputs()),
            "the rows do not fit the matrix");
    nb::gil_scoped_release released;
    matrix.fill(first, int(rows.shape(0)), rows.data(), format);
}

Array project(Projection& projection, const States& rows) {
    require(rows.shape(1) == size_t(projection.matrix().inputs()), "the rows do not fit the matrix");
    std::unique_ptr<float[]> out;
    {
        nb::gil_scoped_release released;
        out = projection.apply(rows.data(), rows.shape(0));
    }
    float* values = out.get();
    return Array(values, {rows.shape(0), size_t(projection.matrix().outputs())}, owner_of(out),
                 {int64_t(projection.out_stride()), 1});
}

std::tuple<Array, Array> forward(Model& model, std::vector<RowsTuple> sequences,
                                 const std::vector<int>& hidden_layers, const std::vector<int>& skipped_blocks) {
    std::vector<Rows> batch;
    for (auto& [cache, tokens, parents, wanted, inputs] : sequences) {
        require(!inputs || (inputs->shape(0) == tokens.size() && inputs->shape(1) == size_t(model.hidden_size())),
                "each token needs one input of the hidden size");
        batch.push_back(
            {cache, std::move(tokens), std::move(parents), std::move(wanted), inputs ? inputs->data() : nullptr});
    }
    Outputs out;
    {
        nb::gil_scoped_release released;
        out = model.forward(batch, hidden_layers, skipped_blocks);
    }
    float *logits = out.logits.get(), *hidden = out.hidden.get();
    return {Array(logits, {out.wanted, size_t(model.vocab_size())}, owner_of(out.logits),
                  {int64_t(out.logits_stride), 1}),
            Array(hidden, {hidden_layers.size(), out.rows, size_t(model.hidden_size())},
                  owner_of(out.hidden))};
}

}  // namespace

NB_MODULE(_kernels, module) {
    // Objects that a daemon thread or a traceback still holds at exit are no leak.
    nb::set_leak_warnings(false);

    module.attr("BAND") = kBand;
    module.attr("PAGE_SLOTS") = kPageSlots;
    module.def("instruction_sets", [] {
        std::vector<std::string> names;
        for (const Kernels* kernels : usable_kernels()) names.push_back(kernels->name);
        return names;
    });

    module.def("agrees_with_portable", [](const std::string& name) { return agrees_with_portable(kernels_named(name)); });

    nb::enum_<Format>(module, "Format")
        .value("f32", Format::f32)
        .value("f16", Format::f16)
        .value("bf16", Format::bf16)
        .value("int8", Format::int8)
        .value("int4", Format::int4)
        .value("w8a8", Format::w8a8);

    nb::enum_<Activation>(module, "Activation")
        .value("silu", Activation::silu)
        .value("gelu_tanh", Activation::gelu_tanh);

    nb::class_<Pool>(module, "Pool").def(nb::init<int>(), "threads"_a);
    nb::class_<Arena>(module, "Arena").def(nb::init<>());

    nb::class_<Matrix>(module, "Matrix")
        .def("__init__",
             [](Matrix* self, Arena& arena, const std::string& kernels, Format format, int outputs, int inputs) {
                 new (self) Matrix(arena, kernels_named(kernels), format, outputs, inputs);
             },
             "arena"_a, "instruction_set"_a, "format"_a, "outputs"_a, "inputs"_a)
        .def_static("bytes_for", &Matrix::bytes_for, "format"_a, "outputs"_a, "inputs"_a)
        .def("fill", fill, "first"_a, "rows"_a.noconvert(), "format"_a);

    nb::class_<Linear>(module, "Linear").def(nb::init<std::shared_ptr<Matrix>, Vector>(), "matrix"_a, "bias"_a);

    nb::class_<Projection>(module, "Projection")
        .def("__init__",
             [](Projection* self, const Linear& linear, const std::string& kernels, std::shared_ptr<Pool> pool) {
                 new (self) Projection(linear, kernels_named(kernels), std::move(pool));
             },
             "linear"_a, "instruction_set"_a, "pool"_a)
        .def("__call__", project, "rows"_a);

    nb::class_<Rope>(module, "Rope").def(nb::init<Vector, float>(), "frequencies"_a, "scale"_a);

    nb::class_<Layer>(module, "Layer")
        .def(nb::init<Vector, Linear, Vector, Vector, int, int, Linear, Vector, Vector, Linear, Linear, Vector,
                      Vector, bool>(),
             "attention_norm"_a, "qkv"_a, "query_norm"_a, "key_norm"_a, "rope"_a, "window"_a, "attention_out"_a,
             "attention_out_norm"_a, "mlp_norm"_a, "gate_up"_a, "down"_a, "down_norm"_a,
             "token_norm"_a = Vector(), "normed_residual"_a = false);

    nb::class_<Architecture>(module, "Architecture")
        .def(nb::init<int, int, int, float, float, float, Activation, std::vector<Rope>, std::shared_ptr<Matrix>,
                      std::vector<Layer>, Vector, std::shared_ptr<Matrix>, std::optional<Linear>>(),
             "heads"_a, "kv_heads"_a, "head_dim"_a, "norm_epsilon"_a, "embedding_scale"_a, "query_scale"_a,
             "activation"_a, "ropes"_a, "embedding"_a, "layers"_a, "final_norm"_a, "output"_a,
             "entry"_a = nb::none());

    nb::class_<Cache>(module, "Cache")
        .def_prop_ro("length", &Cache::length)
        .def_prop_ro("pending", &Cache::pending)
        .def_prop_ro("nbytes", &Cache::bytes)
        .def_prop_ro("page_bytes", &Cache::page_bytes)
        .def("fork", &Cache::fork, "length"_a)
        .def("keep", &Cache::keep, "path"_a)
        .def("truncate", &Cache::truncate, "length"_a);

    nb::class_<Model>(module, "Model")
        .def("__init__",
             [](Model* self, const Architecture& architecture, const std::string& kernels, std::shared_ptr<Pool> pool) {
                 new (self) Model(architecture, kernels_named(kernels), std::move(pool));
             },
             "architecture"_a, "instruction_set"_a, "pool"_a)
        .def("new_cache", &Model::new_cache)
        .def_prop_ro("kv_bytes", &Model::kv_bytes)
        .def("forward", forward, "batch"_a, "hidden_layers"_a, "skipped_blocks"_a = std::vector<int>());
}
