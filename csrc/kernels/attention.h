// Attention for a tile of queries, so that each key and value is read once for all of them.
//
// A score does not depend on the slot that holds its key. Scores are then put in order of position,
// and values are summed in that order, so a token gets the same result in a chain and in a tree.

INLINE uint16_t* keys_of(const HeadView& head, int page) { return head.pages[page] + head.offset; }

INLINE uint16_t* value_of(const HeadView& head, int slot) {
    return keys_of(head, slot / kPageSlots) + kPageSlots * head.dim + slot % kPageSlots * head.padded_dim;
}

void store_kv(const HeadView& head, int slot, const float* key, const float* value) {
    uint16_t* column = keys_of(head, slot / kPageSlots) + slot % kPageSlots / kPanel * head.dim * kPanel + slot % kPanel;
    for (int i = 0; i < head.dim; i += kPanel) {
        int left = head.dim - i;
        uint16_t halves[kPanel];
        store_f16(halves, load_first(key + i, left));
        for (int j = 0; j < lesser(left, kPanel); j++) column[(i + j) * kPanel] = halves[j];
        store_f16(value_of(head, slot) + i, load_first(value + i, left));
    }
}

// out[row][panel] (+)= the sum over steps of rows[row][step] * cached[panel][step].
struct Sweep {
    const uint16_t* cached;
    size_t panel_stride, step_stride;
    int panels, steps;
    const float* rows;
    size_t row_stride;
    float* out;
    size_t out_stride;
    bool resume;
    const uint16_t* ahead;  // as much as is read is fetched from here
    size_t half_page;       // of its keys or values. Two streams come about a tenth sooner than one
};

// Few rows take several panels at once, so that there are enough sums to hide an FMA's latency.
template <int R, int P = (R == 1 || kParts == 1 ? 4 : R <= 3 ? 2 : 1)> void run(Sweep sweep) {
    for (; sweep.panels >= P; sweep.panels -= P) {
        Lanes sums[R][P];
        FOR_ROWS FOR_PANELS sums[r][p] = sweep.resume ? load(sweep.out + r * sweep.out_stride + p * kPanel) : splat(0);
        const uint16_t* cached = sweep.cached;
        for (int step = 0; step < sweep.steps; step++, cached += sweep.step_stride) {
            FOR_PANELS {
                if (p % 2 == 0) fetch(sweep.ahead, p / 2 * sweep.half_page * sizeof(uint16_t));
                Lanes entry = load_f16(cached + p * sweep.panel_stride);
                FOR_ROWS sums[r][p] = accumulate(entry, splat(sweep.rows[r * sweep.row_stride + step]), sums[r][p]);
            }
            sweep.ahead += lesser(P, 2) * kPanel;
        }
        FOR_ROWS FOR_PANELS store(sweep.out + r * sweep.out_stride + p * kPanel, sums[r][p]);
        sweep.cached += P * sweep.panel_stride;
        sweep.out += P * kPanel;
    }
    if constexpr (P > 1) run<R, 1>(sweep);
}

// The first tile brings the page into cache for the second.
INLINE void run_tiles(Sweep sweep, int count) {
    int height = count > kTileRows ? (count + 1) / 2 : count;
    for (int row = 0; row < count; row += height, sweep.rows += height * sweep.row_stride, sweep.out += height * sweep.out_stride)
        with_rows(lesser(height, count - row), [&](auto r) { run<r.value>(sweep); });
}

// scores[query][slot] for the panels that hold slots [first, last). Meanwhile it fetches the next
// page's keys, or on the last page the first values.
void score(const HeadView& head, const float* vectors, int count, int first, int last, float* scores, size_t stride) {
    for (int slot = first / kPanel * kPanel; slot < last;) {
        int page = slot / kPageSlots, end = lesser(last, (page + 1) * kPageSlots);
        Sweep sweep{keys_of(head, page) + slot % kPageSlots * head.dim,
                    size_t(head.dim) * kPanel,
                    kPanel,
                    (end - slot + kPanel - 1) / kPanel,
                    head.dim,
                    vectors,
                    size_t(head.padded_dim),
                    scores + slot,
                    stride,
                    false,
                    end < last ? keys_of(head, page + 1) : value_of(head, first / kPageSlots * kPageSlots),
                    size_t(head.dim) * kPageSlots / 2};
        run_tiles(sweep, count);
        slot = end;
    }
}

// sums[query] += weights[query][i] * (the value in slot first + i), for slots [first, last).
void add_values(const HeadView& head, const float* weights, size_t stride, int count, int first, int last, float* sums) {
    for (int slot = first; slot < last;) {
        int end = lesser(last, (slot / kPageSlots + 1) * kPageSlots);
        Sweep sweep{value_of(head, slot),
                    kPanel,
                    size_t(head.padded_dim),
                    head.padded_dim / kPanel,
                    end - slot,
                    weights + slot - first,
                    stride,
                    sums,
                    size_t(head.padded_dim),
                    true,
                    value_of(head, end < last ? end : slot),
                    size_t(head.padded_dim) * kPageSlots / 2};
        run_tiles(sweep, count);
        slot = end;
    }
}

// The same for one query and positions [first, last), wherever they lie.
void add_path_values(const HeadView& head, const SlotPath& path, const float* weights, int first, int last, float* sums) {
    add_values(head, weights + first, 0, 1, first, lesser(last, path.straight), sums);
    for (int position = greater(first, path.straight); position < last; position++) {
        int slot = path.branch[position - path.straight];
        add_values(head, weights + position, 0, 1, slot, slot + 1, sums);
    }
}

// Replaces scores by e^(score - largest), and returns their sum with the sink's.
float exponentiate(float* scores, int count, float sink) {
    constexpr float kNone = -__builtin_inff();
    Lanes largest = splat(sink), total = splat(0);
    for (int i = 0; i < count; i += kPanel) largest = max(largest, load_first(scores + i, count - i, kNone));
    largest = splat(max_of(largest));
    for (int i = 0; i < count; i += kPanel) {
        Lanes weight = exp(load_first(scores + i, count - i, kNone) - largest);
        store_first(scores + i, count - i, weight);
        total = total + weight;
    }
    return sum_of(total) + (sink > kNone ? max_of(exp(splat(sink) - largest)) : 0);
}

void attend(const HeadView& head, const Query* queries, int count, int window, float* scratch) {
    // Query q sees positions [firsts[q], its own]. All see [shared_first, shared_last), in place.
    int firsts[kSharedQueries];
    int first_slot = INT32_MAX, last_slot = 0, shared_first = 0, shared_last = INT32_MAX;
    float* vectors = scratch;
    for (int q = 0; q < count; q++) {
        const SlotPath& path = *queries[q].path;
        firsts[q] = window ? greater(0, path.position + 1 - window) : 0;
        first_slot = lesser(first_slot, firsts[q]);
        last_slot = greater(last_slot, path.slot + 1);
        shared_first = greater(shared_first, firsts[q]);
        shared_last = lesser(shared_last, path.straight);
        __builtin_memcpy(vectors + q * head.padded_dim, queries[q].vector, head.dim * sizeof(float));
    }
    if (shared_last <= shared_first) shared_first = shared_last = 0;

    float* scores = scratch + kSharedQueries * head.padded_dim;
    size_t stride = size_t(last_slot + kPanel - 1) / kPanel * kPanel;
    score(head, vectors, count, first_slot, last_slot, scores, stride);

    float* sums = vectors;
    __builtin_memset(sums, 0, count * head.padded_dim * sizeof(float));
    float totals[kSharedQueries];
    for (int q = 0; q < count; q++) {
        const SlotPath& path = *queries[q].path;
        float* row = scores + q * stride;
        for (int position = greater(firsts[q], path.straight); position <= path.position; position++)
            row[position] = row[path.branch[position - path.straight]];
        totals[q] = exponentiate(row + firsts[q], path.position + 1 - firsts[q], queries[q].sink);
        add_path_values(head, path, row, firsts[q], shared_first, sums + q * head.padded_dim);
    }
    add_values(head, scores + shared_first, stride, count, shared_first, shared_last, sums);
    for (int q = 0; q < count; q++) {
        const SlotPath& path = *queries[q].path;
        float* sum = sums + q * head.padded_dim;
        add_path_values(head, path, scores + q * stride, greater(firsts[q], shared_last), path.position + 1, sum);
        for (int i = 0; i < head.dim; i += kPanel)
            store_first(queries[q].out + i, head.dim - i, load(sum + i) / splat(totals[q]));
    }
}
