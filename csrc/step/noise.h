// Gumbel noise that is a hash of the seed, the choice, the position and the token.
//
// Gumbel noise is -log of an exponential. The least of 32 exponentials is itself one, divided by 32, and each of
// the others exceeds it by a further one. So a run of 32 tokens draws its least first, which bounds the noise of
// the whole run, and most runs are ruled out by that one hash.
#pragma once

#include <cstdint>

#include "logits.h"

namespace draftline {

class Noise {
public:
    Noise(uint64_t seed, uint64_t choice, uint64_t position) : key_(mix(mix(mix(seed) + choice) + position)) {}

    double of(int token) const {
        uint64_t run = run_bits(token >> kRunBits);
        double least = exponential(run) / kRun;
        return -maths::log(is_luckiest(token, run) ? least : least + exponential(token_bits(token)));
    }

    // Upper bounds, which need no logarithm.
    float run_bound(int run) const { return bound(run_bits(run), kRunBits); }
    float token_bound(int token) const {
        uint64_t run = run_bits(token >> kRunBits);
        return is_luckiest(token, run) ? bound(run, kRunBits) : bound(token_bits(token), 0);
    }

private:
    static constexpr int kRunBits = 5;
    static_assert(1 << kRunBits == kRun);
    static constexpr uint64_t kStep = 0x9E3779B97F4A7C15;

    // SplitMix64 (Steele et al. 2014).
    static uint64_t mix(uint64_t bits) {
        bits += kStep;
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
        return bits ^ bits >> 31;
    }

    // The top 52 bits give a uniform number, and the exponential is never less than that number.
    static double exponential(uint64_t bits) { return -maths::log(1 - (double(bits >> 12) + 0.5) * 0x1p-52); }
    static float bound(uint64_t bits, int halvings) { return 0.7f * float(__builtin_clzll(bits | 1 << 11) + 1 + halvings); }
    static bool is_luckiest(int token, uint64_t run) { return ((uint64_t(token) ^ run) & (kRun - 1)) == 0; }

    uint64_t run_bits(int64_t run) const { return mix(key_ + kStep * uint64_t(2 * run)); }
    uint64_t token_bits(int64_t token) const { return mix(key_ + kStep * uint64_t(2 * token + 1)); }

    uint64_t key_;
};

}  // namespace draftline
