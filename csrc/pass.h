// One forward pass: the layer loop, as a sequence of parallel stages.
#pragma once

#include <algorithm>
#include <cmath>

#include "model.h"

namespace draftline {

class Model::Pass {
public:
    // Takes all the memory that the pass needs, and only then adds the rows to their caches.
    Pass(Model& model, const std::vector<Rows>& batch, const std::vector<int>& hidden_layers)
        : net_(model.net_), kernels_(model.kernels_), pool_(*model.pool_), space_(model.space_),
          hidden_layers_(hidden_layers), hidden_(model.hidden_size()) {
        allocate(batch);
        rows_.reserve(out_.rows);
        for (const Rows& rows : batch) {
            size_t first = rows_.size();
            for (size_t i = 0; i < rows.tokens.size(); i++) {
                Row& row = rows_.emplace_back(Row{rows.cache.get(), rows.tokens[i], int(rows_.size())});
                if (rows.inputs) row.input = rows.inputs + i * hidden_;
                row.lineage = rows.cache->append(rows.parents[i], row.branch);
            }
            for (int i : rows.wanted) rows_[first + i].wanted = true;
        }
        for (Row& row : rows_) live_.push_back(&row);
    }

    // `runs` says which blocks do.
    Outputs run(const std::vector<bool>& runs) {
        int layers = int(net_.layers.size());
        for_rows([&](const Row& row, int i, float* space) { begin(row, i, space); });
        if (net_.entry) end_block(*net_.entry, kNoNorm);
        for (int index = 0; index < layers; index++) {
            if (runs[2 * index]) attention_block(net_.layers[index], index);
            if (runs[2 * index + 1]) mlp_block(net_.layers[index]);
        }
        for_rows([&](const Row& row, int i, float* normed) {
            norm(settle(row, i), net_.final_norm, normed);
            prepare(*net_.output, normed, i);
            report(row, layers, normed);
            if (row.wanted) report(row, layers + 1, residual(row));
        });
        project_logits();
        return std::move(out_);
    }

private:
    static inline const Vector kNoNorm;

    struct Row {
        Cache* cache;
        int token, index;
        const float* input = nullptr;
        bool wanted = false;
        Lineage lineage{};
        std::vector<int> branch{};
    };

    // The product that ended the last block, and the norm of its result.
    struct BlockEnd {
        const Linear* linear;
        const Vector* norm;
    };

    void allocate(const std::vector<Rows>& batch) {
        size_t rows = 0, wanted = 0, slots = 0;
        for (const Rows& each : batch) {
            each.cache->reserve(each.tokens.size());
            rows += each.tokens.size();
            wanted += each.wanted.size();
            slots = std::max(slots, each.cache->length() + each.cache->pending() + each.tokens.size());
        }
        size_t widest = 2 * hidden_;
        for (const Layer& layer : net_.layers)
            widest = std::max<size_t>({widest, size_t(layer.qkv.matrix->outputs()),
                                       size_t(layer.gate_up.matrix->outputs())});
        projected_stride_ = stride_for(widest);
        thread_stride_ = stride_for(std::max<size_t>(
            2 * hidden_, kTileRows * (round_up(net_.head_dim, kPanel) + round_up(slots, kPageSlots))));
        space_.residual.reserve(rows * stride_for(hidden_));
        space_.projected.reserve(rows * projected_stride_);
        space_.prepared.reserve(rows * projected_stride_ * sizeof(float));
        space_.attended.reserve(rows * stride_for(net_.heads * net_.head_dim));
        space_.rotation.reserve(rows * net_.ropes.size() * net_.head_dim);
        space_.per_thread.reserve(pool_.threads() * thread_stride_);
        out_ = {rows, wanted, size_t(net_.output->bands()) * kBand, nullptr, nullptr};
        out_.logits.reset(new float[wanted * out_.logits_stride]);
        out_.hidden.reset(new float[hidden_layers_.size() * rows * hidden_]());
    }

    float* residual(const Row& row) const { return space_.residual.data() + row.index * stride_for(hidden_); }
    // Cosines, then sines.
    float* rotation(const Row& row, size_t rope) const {
        return space_.rotation.data() + (row.index * net_.ropes.size() + rope) * net_.head_dim;
    }
    float* attended(const Row& row) const {
        return space_.attended.data() + row.index * stride_for(net_.heads * net_.head_dim);
    }
    // The last product's result, by place among the rows that were live then.
    float* projected(int i) const { return space_.projected.data() + i * projected_stride_; }
    float* thread_space(int thread) const { return space_.per_thread.data() + thread * thread_stride_; }

    Inputs inputs_for(const Matrix& matrix) const {
        return {int(live_.size()), stride_for(matrix.inputs()) * sizeof(float), space_.prepared.data()};
    }

    bool asked_for(int hidden_layer) const {
        return std::count(hidden_layers_.begin(), hidden_layers_.end(), hidden_layer) > 0;
    }

    // Calls body(row, its place among the live rows, space for two hidden states).
    template <class Body>
    void for_rows(const Body& body) {
        pool_.run(int(live_.size()), [&](int i, int thread) { body(*live_[i], i, thread_space(thread)); });
    }

    void drop_unwanted() {
        live_.erase(std::remove_if(live_.begin(), live_.end(), [](Row* row) { return !row->wanted; }),
                    live_.end());
    }

    void embed(const Row& row, float* out) {
        kernels_.unpack(net_.embedding->view(), row.token, out, hidden_);
        kernels_.scale(out, net_.embedding_scale, hidden_);
    }

    // Sets the row's first state, or prepares what the entry makes it from, and its rotations.
    void begin(const Row& row, int i, float* space) {
        if (net_.entry) {
            embed(row, space);
            std::copy_n(row.input, hidden_, space + hidden_);
            prepare(*net_.entry->matrix, space, i);
            std::fill_n(residual(row), hidden_, 0.f);
        } else if (row.input) {
            std::copy_n(row.input, hidden_, residual(row));
        } else {
            embed(row, residual(row));
        }
        for (size_t index = 0; index < net_.ropes.size(); index++) {
            const Rope& rope = net_.ropes[index];
            for (size_t i = 0, pairs = rope.frequencies.size(); i < pairs; i++) {
                float angle = float(row.lineage.position) * rope.frequencies[i];
                rotation(row, index)[i] = std::cos(angle) * rope.scale;
                rotation(row, index)[pairs + i] = std::sin(angle) * rope.scale;
            }
        }
    }

    void norm_in_place(float* values, const Vector& weight) {
        if (!weight.empty()) kernels_.rms_norm(values, weight.data(), net_.norm_epsilon, values, int(weight.size()));
    }

    void add_bias(const Linear& linear, float* result, int first, int count) {
        if (!linear.bias.empty()) kernels_.add(result + first, linear.bias.data() + first, count);
    }

    void prepare(const Matrix& matrix, const float* values, int i) {
        Inputs inputs = inputs_for(matrix);
        kernels_.prepare(matrix.view(), values, matrix.inputs(), inputs.data + i * inputs.stride);
    }

    void norm(const float* state, const Vector& weight, float* out) {
        if (weight.empty()) std::copy_n(state, hidden_, out);
        else kernels_.rms_norm(state, weight.data(), net_.norm_epsilon, out, hidden_);
    }

    void report(const Row& row, int hidden_layer, const float* state) {
        for (size_t asked = 0; asked < hidden_layers_.size(); asked++)
            if (hidden_layers_[asked] == hidden_layer)
                std::copy_n(state, hidden_, &out_.hidden[(asked * out_.rows + row.index) * hidden_]);
    }

    // The result is added to the residual stream by the next stage, which saves one of its own.
    void end_block(const Linear& linear, const Vector& norm) {
        multiply(*linear.matrix);
        previous_ = {&linear, &norm};
    }

    // Adds the last block's result to the row's residual stream, and returns that.
    float* settle(const Row& row, int i) {
        if (previous_.linear) {
            add_bias(*previous_.linear, projected(i), 0, hidden_);
            norm_in_place(projected(i), *previous_.norm);
            kernels_.add(residual(row), projected(i), hidden_);
        }
        return residual(row);
    }

    void attention_block(const Layer& layer, int index) {
        for_rows([&](const Row& row, int i, float* joined) {
            float* normed = joined;
            if (!layer.token_norm.empty()) {
                embed(row, joined);
                norm_in_place(joined, layer.token_norm);
                normed += hidden_;
            }
            norm(settle(row, i), layer.attention_norm, normed);
            report(row, index, residual(row));
            if (layer.normed_residual) std::copy_n(normed, hidden_, residual(row));
            prepare(*layer.qkv.matrix, joined, i);
        });
        multiply(*layer.qkv.matrix);
        store_keys(layer, index);
        // The last layer's keys and values are all that later rows need from a prompt row.
        if (size_t(index + 1) == net_.layers.size() && !asked_for(index + 1)) drop_unwanted();
        attend(layer, index);
        for_rows([&](const Row& row, int i, float*) { prepare(*layer.attention_out.matrix, attended(row), i); });
        end_block(layer.attention_out, layer.attention_out_norm);
    }

    void mlp_block(const Layer& layer) {
        for_rows([&](const Row& row, int i, float* normed) {
            norm(settle(row, i), layer.mlp_norm, normed);
            prepare(*layer.gate_up.matrix, normed, i);
        });
        multiply(*layer.gate_up.matrix);
        activate(layer);
        end_block(layer.down, layer.down_norm);
    }

    void multiply(const Matrix& matrix) { multiply(matrix, space_.projected.data(), projected_stride_); }

    void multiply(const Matrix& matrix, float* out, size_t out_stride) {
        draftline::multiply(kernels_, pool_, matrix, inputs_for(matrix), out, out_stride);
    }

    // Finishes head number `head` of the row's queries or keys in place, and returns it.
    float* position_head(const Layer& layer, const Row& row, int head, const Vector& norm) {
        int dim = net_.head_dim, pairs = int(net_.ropes[layer.rope].frequencies.size());
        float* vector = projected(row.index) + head * dim;
        add_bias(layer.qkv, projected(row.index), head * dim, dim);
        norm_in_place(vector, norm);
        kernels_.rotate(vector, rotation(row, layer.rope), rotation(row, layer.rope) + pairs, pairs);
        return vector;
    }

    // Split by head, since the keys of neighbouring rows share cache lines.
    void store_keys(const Layer& layer, int index) {
        int dim = net_.head_dim;
        pool_.run(net_.kv_heads, [&](int head, int) {
            int value = (net_.heads + net_.kv_heads + head) * dim;
            for (const Row& row : rows_) {
                const float* key = position_head(layer, row, net_.heads + head, layer.key_norm);
                add_bias(layer.qkv, projected(row.index), value, dim);
                kernels_.store_kv(row.cache->head(index, head), row.lineage.slot, key,
                                  projected(row.index) + value);
            }
        });
    }

    // The queries that read one KV head are numbered by live row, then by head within the group.
    // Returns where each tile of them starts, and the end. No tile spans two sequences.
    std::vector<int> query_tiles(int group) const {
        std::vector<int> starts{0};
        for (size_t first = 0, last = 0; first < live_.size(); first = last) {
            while (last < live_.size() && live_[last]->cache == live_[first]->cache) last++;
            int64_t queries = int64_t(last - first) * group, tiles = (queries + kTileRows - 1) / kTileRows;
            for (int t = 1; t <= tiles; t++) starts.push_back(int(first * group + queries * t / tiles));
        }
        return starts;
    }

    void attend(const Layer& layer, int index) {
        int group = net_.heads / net_.kv_heads;
        std::vector<int> starts = query_tiles(group);
        int tiles = int(starts.size()) - 1;
        pool_.run(net_.kv_heads * tiles, [&](int task, int thread) {
            int kv_head = task / tiles, first = starts[task % tiles], count = starts[task % tiles + 1] - first;
            Query queries[kTileRows];
            for (int q = 0; q < count; q++) {
                const Row& row = *live_[(first + q) / group];
                int head = kv_head * group + (first + q) % group;
                float* query = position_head(layer, row, head, layer.query_norm);
                kernels_.scale(query, net_.query_scale, net_.head_dim);
                queries[q] = {&row.lineage, query, attended(row) + head * net_.head_dim};
            }
            kernels_.attend(live_[first / group]->cache->head(index, kv_head), queries, count,
                            layer.window, thread_space(thread));
        });
    }

    void activate(const Layer& layer) {
        int inner = layer.down.matrix->inputs();
        for_rows([&](const Row&, int i, float*) {
            add_bias(layer.gate_up, projected(i), 0, 2 * inner);
            kernels_.activate(net_.activation, projected(i), projected(i) + inner, inner);
            prepare(*layer.down.matrix, projected(i), i);
        });
    }

    void project_logits() {
        Inputs inputs = inputs_for(*net_.output);
        for (size_t i = 0, kept = 0; i < live_.size(); i++) {
            if (!live_[i]->wanted) continue;
            if (kept != i) std::copy_n(inputs.data + i * inputs.stride, inputs.stride, inputs.data + kept * inputs.stride);
            kept++;
        }
        drop_unwanted();
        multiply(*net_.output, out_.logits.get(), out_.logits_stride);
    }

    const Architecture& net_;
    const Kernels& kernels_;
    Pool& pool_;
    Workspace& space_;
    const std::vector<int>& hidden_layers_;
    int hidden_;
    size_t projected_stride_ = 0, thread_stride_ = 0;
    BlockEnd previous_{};
    std::vector<Row> rows_;
    std::vector<Row*> live_;   // the rows that are still being computed
    Outputs out_;
};

}  // namespace draftline
