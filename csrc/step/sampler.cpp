#include "sampler.h"

namespace draftline {

// Nats below the best token. A million such tokens together would be lost in the rounding of a float.
constexpr float kNegligible = 32;

Sampler::Sampler(Options options, const Picks& biases, Mask mask) : options_(std::move(options)), mask_(std::move(mask)) {
    has_penalties_ = options_.repetition_penalty != 1 || options_.presence_penalty || options_.frequency_penalty;
    for (auto [token, bias] : biases) adjustments_[token].bias = bias;
}

void Sampler::commit(int token) {
    generated_++;
    if (has_penalties_) adjustments_[token].count++;
}

int Sampler::sample(Logits row) const {
    Peaks peaks(processed(row, {}));
    if (!peaks.is_finite()) return -1;
    return options_.seed ? perturbed(peaks, floor_of(peaks, kNegligible), 0, 0).second.first : peaks.best_token();
}

Picks Sampler::likeliest(Logits row, const Path& path, size_t count) const {
    if (!options_.seed) return draftline::likeliest(processed(row, path), count);
    Peaks peaks(processed(row, path));
    if (!peaks.is_finite()) return {};
    auto [scores, best] = perturbed(peaks, floor_of(peaks, kDraftWindow), path.size(), kDraftWindow);
    return softmax_top(std::move(scores), best.second, count);
}

double Sampler::score(Logits row, int token) const {
    Peaks peaks(processed(row, {}));
    if (row.tokens || token < 0 || token >= peaks.row().size || !peaks.is_finite()) return -INFINITY;
    float logit = peaks.row().values[token];
    if (!options_.seed) return logit;
    if (logit < floor_of(peaks, kNegligible)) return -INFINITY;
    return logit + options_.temperature * Noise(*options_.seed, options_.choice, generated_).of(token);
}

std::vector<double> Sampler::distribution(Logits row, const Path& path) const {
    Peaks peaks(processed(row, path));
    if (!peaks.is_finite()) return {};
    std::vector<double> weights(vocab_size());
    double total = 0;
    for (auto [token, logit] : peaks.at_least(floor_of(peaks, kNegligible)))
        if (token >= 0 && token < vocab_size())
            total += weights[token] = maths::exp((logit - peaks.max()) / options_.temperature);
    if (!(total > 0)) return {};
    for (double& weight : weights) weight /= total;
    return weights;
}

float Sampler::adjusted(int token, float logit, const Path& path) const {
    auto found = adjustments_.find(token);
    auto [bias, count] = found == adjustments_.end() ? Adjustment() : found->second;
    count += int(std::count(path.begin(), path.end(), token));
    logit += bias;
    if (count || std::binary_search(options_.prompt.begin(), options_.prompt.end(), token))
        logit = logit > 0 ? logit / options_.repetition_penalty : logit * options_.repetition_penalty;
    return count ? logit - (float(count) * options_.frequency_penalty + options_.presence_penalty) : logit;
}

Logits Sampler::processed(Logits row, const Path& path) const {
    if (!row.tokens && row.size > vocab_size()) row = {row.values, vocab_size()};
    const bool* is_allowed = allowed(path);
    bool is_too_short = !is_allowed && generated_ + int(path.size()) < options_.min_tokens;
    if (!has_penalties_ && adjustments_.empty() && !is_allowed && !is_too_short) return row;

    thread_local std::vector<float> copy;
    copy.assign(row.values, row.values + row.size);
    float* scores = copy.data();
    const std::vector<int>& eos_ids = options_.eos_ids;
    if (row.tokens) {
        for (int index = 0; index < row.size; index++) {
            int token = row.tokens[index];
            if (token < 0 || token >= vocab_size()) continue;
            bool is_masked = is_allowed ? !is_allowed[token] : is_too_short && std::count(eos_ids.begin(), eos_ids.end(), token);
            scores[index] = is_masked ? -INFINITY : adjusted(token, scores[index], path);
        }
        return {scores, row.size, row.tokens};
    }
    auto adjust = [&](int token) {
        if (token >= 0 && token < row.size) scores[token] = adjusted(token, row.values[token], path);
    };
    for (int token : options_.prompt) adjust(token);
    for (int token : path) adjust(token);
    for (const auto& entry : adjustments_) adjust(entry.first);
    if (auto* flags = reinterpret_cast<const uint8_t*>(is_allowed))  // as bytes, the loop is vectorised
        for (int token = 0; token < row.size; token++) scores[token] = flags[token] ? scores[token] : -INFINITY;
    for (int token : eos_ids)
        if (is_too_short && token >= 0 && token < row.size) scores[token] = -INFINITY;
    return {scores, row.size};
}

// The lowest logit that top-k, top-p and min-p keep. Ties all stay.
float Sampler::floor_of(const Peaks& peaks, float negligible) const {
    double temperature = options_.temperature;
    float floor = -INFINITY;
    size_t count = options_.top_k;
    // A sparse row ends with all its other tokens together, which must not take a place among the top k.
    if (Logits row = peaks.row(); count && row.tokens) {
        float others = row.values[row.size - 1];
        count += size_t(std::count_if(row.values, row.values + row.size, [&](float logit) { return logit > others; })) < count;
    }
    if (count && count < size_t(peaks.row().size)) {
        if (std::vector<float> runs = peaks.runs(); count <= runs.size()) {  // so many runs each have such a token
            std::nth_element(runs.begin(), runs.begin() + count - 1, runs.end(), std::greater<>());
            floor = runs[count - 1];
        }
        Picks best = peaks.at_least(floor);
        keep_best(best, count);
        floor = best.back().second;
    }
    if (options_.top_p < 1) {
        auto weight = [&](Pick pick) { return maths::exp<8>((pick.second - peaks.max()) / temperature); };
        Picks kept = peaks.at_least(std::max(floor, float(peaks.max() - temperature * negligible)));
        double total = 0, mass = 0;
        for (Pick pick : kept) total += weight(pick);
        // All the tokens below this are together too little to be needed, which saves sorting them.
        double least = peaks.max() + temperature * maths::log((1 - options_.top_p) * total / double(kept.size()));
        kept.erase(std::remove_if(kept.begin(), kept.end(), [&](Pick pick) { return pick.second < least; }), kept.end());
        keep_best(kept, kept.size());
        for (size_t rank = 0; rank < kept.size() && mass < options_.top_p * total; rank++) {
            mass += weight(kept[rank]);
            floor = kept[rank].second;
        }
    }
    return options_.min_p > 0 ? std::max(floor, float(peaks.max() + temperature * maths::log(options_.min_p))) : floor;
}

std::pair<Picks, Pick> Sampler::perturbed(const Peaks& peaks, float floor, size_t depth, float window) const {
    Noise noise(*options_.seed, options_.choice, generated_ + depth);
    double temperature = options_.temperature;
    // Scores are relative to the highest logit, so that the faintest noise still breaks a tie.
    int winner = peaks.best_token();
    double best = temperature * noise.of(winner), max = peaks.max();
    auto may_matter = [&](float logit, float noise_bound) { return logit - max + temperature * noise_bound >= best - window; };
    Picks scores;
    for (int run = 0; run < int(peaks.runs().size()); run++) {
        float peak = peaks.runs()[run];
        if (peak < floor || (!peaks.row().tokens && !may_matter(peak, noise.run_bound(run)))) continue;
        float bound = peaks.row().tokens ? 64 : noise.run_bound(run);
        peaks.in_run(run, [&](int token, float logit) {
            if (logit < floor || !may_matter(logit, bound) || !may_matter(logit, noise.token_bound(token))) return;
            double score = logit - max + temperature * noise.of(token);
            if (score > best) best = score, winner = token;
            if (score >= best - window) scores.emplace_back(token, float(score));
        });
    }
    return {std::move(scores), {winner, float(best)}};
}

}  // namespace draftline
