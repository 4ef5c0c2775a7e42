// Elementary functions from IEEE arithmetic alone. Each system's maths library rounds in its own way, so
// whatever decides a token or a logprob uses these. They are within a few units of a double's last place.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

namespace draftline::maths {

namespace detail {

// The first part of each has few enough bits that its product with a whole number is exact.
constexpr double kLn2[] = {0x1.62e42ffp-1, -0x1.718432a1b0e26p-35};
constexpr double kHalfPi[] = {0x1.921fb54p0, 0x1.10b4611a62633p-30};

// Adding this rounds to a whole number, which is then in the sum's lowest bits.
constexpr double kRounder = 0x1.8p52;

template <class To, class From> To bits_as(From value) {
    To result;
    std::memcpy(&result, &value, sizeof result);
    return result;
}

constexpr double factorial(int n) { return n < 2 ? 1 : n * factorial(n - 1); }

// The sum of x^i / (First + i * Step)!, up to Last!.
template <int First, int Step, int Last> inline double taylor(double x) {
    constexpr double kFirst = 1 / factorial(First);
    if constexpr (First == Last) return kFirst;
    else return kFirst + x * taylor<First + Step, Step, Last>(x);
}

}  // namespace detail

// A result below 1e-304 is 0. A lower Degree is quicker: 8 is enough for a float.
template <int Degree = 13> inline double exp(double x) {
    using namespace detail;
    if (!(x > -700 && x < 700)) return x < 0 ? 0 : x + INFINITY;
    double shifted = x * (1 / (kLn2[0] + kLn2[1])) + kRounder, doublings = shifted - kRounder;
    double rest = (x - doublings * kLn2[0]) - doublings * kLn2[1];
    return taylor<0, 1, Degree>(rest) * bits_as<double>((bits_as<uint64_t>(shifted) + 1023) << 52);
}

inline float expf(float x) { return float(exp<8>(x)); }

// log(m) is 2 atanh((m - 1) / (m + 1)), whose series is short for m near 1.
inline double log(double x) {
    using namespace detail;
    if (!(x > 0 && x < INFINITY)) return x == 0 ? -INFINITY : x > 0 ? x : NAN;
    int doublings;
    double mantissa = std::frexp(x, &doublings);
    if (mantissa < 0.7071) mantissa *= 2, doublings--;
    double ratio = (mantissa - 1) / (mantissa + 1), square = ratio * ratio, sum = 0;
    for (int odd = 21; odd > 1; odd -= 2) sum = square * (1.0 / odd + sum);
    return doublings * kLn2[0] + (2 * ratio + (2 * ratio * sum + doublings * kLn2[1]));
}

// The quotient undoes the rounding of the sum.
inline double log1p(double x) {
    double sum = 1 + x;
    return sum == 1 ? x : log(sum) * (x / (sum - 1));
}

// The error grows beyond 1e8 radians.
inline std::pair<double, double> cos_and_sin(double angle) {
    using namespace detail;
    double shifted = angle * (1 / (kHalfPi[0] + kHalfPi[1])) + kRounder, quarters = shifted - kRounder;
    double rest = (angle - quarters * kHalfPi[0]) - quarters * kHalfPi[1];
    double cos = taylor<0, 2, 16>(-rest * rest), sin = rest * taylor<1, 2, 15>(-rest * rest);
    uint64_t quadrant = bits_as<uint64_t>(shifted);
    if (quadrant & 1) cos = -std::exchange(sin, cos);
    return quadrant & 2 ? std::pair(-cos, -sin) : std::pair(cos, sin);
}

}  // namespace draftline::maths
