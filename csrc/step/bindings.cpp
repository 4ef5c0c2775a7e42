// The extension module for a step's loops. Its types are described in _loops.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "lookup.h"
#include "next_token_table.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace draftline;

namespace {

// Rows of logits: an array, an array with its peaks, or for each row a list of some tokens and their probabilities.
class Rows {
public:
    explicit Rows(nb::handle given) {
        if (nb::isinstance<nb::list>(given)) sparse_ = nb::cast<std::vector<Picks>>(given);
        else if (nb::isinstance<nb::tuple>(given)) std::tie(dense_, peaks_) = nb::cast<std::pair<Dense, RowPeaks>>(given);
        else dense_ = nb::cast<Dense>(given);
        require(!peaks_.is_valid() || (peaks_.shape(0) == size() && peaks_.shape(1) == (dense_.shape(1) + kRun - 1) / kRun),
                "the peaks do not fit the logits");
        require(!dense_.is_valid() || dense_.size() == 0 || dense_.shape(1) == 1 || dense_.stride(1) == 1,
                "a row must be contiguous");
    }

    size_t size() const { return dense_.is_valid() ? dense_.shape(0) : sparse_.size(); }

    // A sparse row lasts until the next is taken.
    Logits operator[](size_t index) {
        require(index < size(), "there is no such row");
        const float* peaks = peaks_.is_valid() ? peaks_.data() + index * peaks_.shape(1) : nullptr;
        if (dense_.is_valid()) return {dense_.data() + int64_t(index) * dense_.stride(0), int(dense_.shape(1)), nullptr, peaks};
        float rest = 1;
        tokens_.clear(), values_.clear();
        for (auto [token, probability] : sparse_[index])
            tokens_.push_back(token), values_.push_back(std::log(probability)), rest -= probability;
        tokens_.push_back(kOtherTokens), values_.push_back(std::log(std::max(rest, 0.f)));
        return {values_.data(), int(values_.size()), tokens_.data()};
    }

private:
    using Dense = nb::ndarray<const float, nb::ndim<2>, nb::device::cpu>;
    using RowPeaks = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

    Dense dense_;
    RowPeaks peaks_;
    std::vector<Picks> sparse_;
    std::vector<int> tokens_;
    std::vector<float> values_;
};

Sampler::Mask mask_of(nb::object allowed, size_t vocab_size) {
    using Flags = nb::ndarray<const bool, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
    if (allowed.is_none()) return nullptr;
    return [allowed, vocab_size, flags = Flags()](const Path& path) mutable {
        flags = nb::cast<Flags>(allowed(path));
        require(flags.size() == vocab_size, "a mask must cover the vocabulary");
        return flags.data();
    };
}

template <class Value> nb::bytes bytes_of(const std::vector<Value>& values) {
    return nb::bytes(values.data(), values.size() * sizeof(Value));
}

void bind_sampling(nb::module_& module) {
    module.def("log_sum_exp", [](nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu> logits) {
        require(logits.size() > 0, "there are no logits");
        return log_sum_exp(logits.data(), logits.size());
    });
    module.def("likeliest", [](nb::handle given, size_t count) {
        Rows rows(given);
        std::vector<Picks> found;
        for (size_t index = 0; index < rows.size(); index++) found.push_back(likeliest(rows[index], count));
        return found;
    });

    nb::class_<Sampler>(module, "Sampler")
        .def(
            "__init__",
            [](Sampler* self, nb::handle params, int vocab_size, std::optional<uint64_t> seed, uint64_t choice,
               std::vector<int> eos_ids, std::vector<int> prompt, const Picks& biases, nb::object allowed) {
                auto number = [&](const char* name) { return nb::cast<std::optional<double>>(params.attr(name)).value_or(0); };
                auto count = [&](const char* name) { return int(std::min(number(name), 1e9)); };
                new (self) Sampler({number("temperature"), number("top_p"), number("min_p"), float(number("repetition_penalty")),
                                    float(number("presence_penalty")), float(number("frequency_penalty")), count("top_k"),
                                    vocab_size, count("min_tokens"), seed, choice, std::move(eos_ids), std::move(prompt)},
                                   biases, mask_of(allowed, vocab_size));
            },
            "params"_a, "vocab_size"_a, "seed"_a.none(), "choice"_a, "eos_ids"_a, "prompt"_a, "biases"_a, "allowed"_a.none())
        .def("commit", &Sampler::commit)
        .def("sample", [](const Sampler& sampler, nb::handle rows, size_t index) { return sampler.sample(Rows(rows)[index]); })
        .def("score", [](const Sampler& sampler, nb::handle rows, size_t index,
                         int token) { return sampler.score(Rows(rows)[index], token); })
        .def("distribution", [](const Sampler& sampler, nb::handle rows, size_t index, const Path& path) {
            return bytes_of(sampler.distribution(Rows(rows)[index], path));
        });
}

void bind_trees(nb::module_& module) {
    nb::class_<Calibration>(module, "Calibration").def(nb::init<>());

    nb::class_<Tree>(module, "Tree")
        .def(nb::init<int>())
        .def("reset", &Tree::reset)
        .def("token", &Tree::token)
        .def("parent", &Tree::parent)
        .def("depth", &Tree::depth)
        .def("path", [](const Tree& tree, int node) { return nb::tuple(nb::cast(tree.path(node))); })
        .def("add", &Tree::add)
        .def("is_placed", &Tree::is_placed)
        .def("place", &Tree::place, "source"_a, "nodes"_a, "first_slot"_a, "root_parent"_a, "one_level"_a = false)
        .def("slots_along", &Tree::slots_along);

    nb::class_<DraftTree, Tree>(module, "DraftTree")
        .def(nb::init<std::shared_ptr<Sampler>, std::shared_ptr<Calibration>, int>())
        .def_rw("floor", &DraftTree::floor)
        .def_rw("sources", &DraftTree::sources)
        .def("start", &DraftTree::start)
        .def("propose", &DraftTree::propose)
        .def("propose_logits",
             [](DraftTree& tree, int source, const Tree::Nodes& nodes, nb::handle given, float trust) {
                 Rows rows(given);
                 for (size_t index = 0; index < nodes.size(); index++) {
                     Picks picks = tree.sampler().likeliest(rows[index], tree.path(nodes[index]), DraftTree::kAlternatives);
                     for (Pick& pick : picks) pick.second *= trust;
                     tree.propose(source, nodes[index], std::move(picks));
                 }
             })
        .def("picks",
             [](const DraftTree& tree, int source, int node) {
                 Picks picks;
                 for (auto [proposer, token, log_odds] : tree.proposals(node))
                     if (proposer == source) picks.emplace_back(token, log_odds);
                 return picks;
             })
        .def("settle", &DraftTree::settle)
        .def("with_ancestors", &DraftTree::with_ancestors)
        .def("retire", &DraftTree::retire)
        .def("frontier", &DraftTree::frontier)
        .def("prospects", &DraftTree::prospects)
        .def("probabilities", &DraftTree::probabilities)
        .def("choose", &DraftTree::choose)
        .def("foresaw", &DraftTree::foresaw)
        .def("learn", &DraftTree::learn);
}

void bind_drafters(nb::module_& module) {
    module.attr("LONGEST_MATCH") = kLongestMatch;
    module.def("match_odds", match_odds);
    module.def("matches", [](nb::ndarray<const int, nb::ndim<1>, nb::c_contig, nb::device::cpu> text, const Path& tail, int near,
                             int reach) {
        int size = int(text.size());
        require(near >= 0 && near <= size && reach >= 0, "there is no such position");
        Matches matches(text.data(), tail);
        matches.scan(near, near + std::min(reach, size - near), 1);
        matches.scan(near - 1, std::max(near - reach, 0), -1);
        return matches.best();
    });

    nb::class_<Lookup>(module, "Lookup")
        .def(nb::init<std::vector<int>>())
        .def("extend", &Lookup::extend)
        .def("add_source", &Lookup::add_source)
        .def("propose", [](const Lookup& lookup, DraftTree& tree, int source, const Tree::Nodes& nodes) {
            tree.expand(source, nodes, [&](const Path& path) { return lookup.picks_after(path); });
        });

    nb::class_<TableReader>(module, "TableReader").def(nb::init<uint64_t, uint64_t>()).def("extend", &TableReader::extend);

    nb::class_<NextTokenTable>(module, "NextTokenTable")
        .def(nb::init<int64_t>())
        .def_prop_ro("capacity", &NextTokenTable::capacity)
        .def_prop_ro("count", &NextTokenTable::count)
        .def("since", [](const NextTokenTable& table, int64_t count) { return bytes_of(table.since(count)); })
        .def("add",
             [](NextTokenTable& table, nb::bytes data) {
                 Observation observation;
                 for (size_t at = 0; at + sizeof observation <= data.size(); at += sizeof observation) {
                     std::memcpy(&observation, data.c_str() + at, sizeof observation);
                     table.add(observation);
                 }
             })
        .def("hide_own_answers", &NextTokenTable::hide_own_answers)
        .def("learn",
             [](NextTokenTable& table, const TableReader& reader, const DraftTree& tree, nb::handle given) {
                 Rows rows(given);
                 for (size_t index = 0; index < tree.chosen().size(); index++)
                     table.learn(reader, tree.path(tree.chosen()[index]), rows[index]);
             })
        .def("propose",
             [](const NextTokenTable& table, const TableReader& reader, DraftTree& tree, int source, const Tree::Nodes& nodes) {
                 tree.expand(source, nodes, [&](const Path& path) { return table.picks_after(reader, path); });
             });
}

}  // namespace

NB_MODULE(_loops, module) {
    // Objects that a daemon thread or a traceback still holds at exit are no leak.
    nb::set_leak_warnings(false);
    bind_sampling(module);
    bind_trees(module);
    bind_drafters(module);
}
