// CUDA's built-in functions, as its Math API and the PTX manual define them.
#include <math.h>

#define ATOMIC_OF(name, T, result)                       \
    T name(T* at, T x) {                                 \
        check(at, sizeof(T), sizeof(T), ATOMIC, CALLER); \
        T old = *at;                                     \
        *at = result;                                    \
        return old;                                      \
    }
#define ATOMIC_EXTREMES(T)                    \
    ATOMIC_OF(atomicMin, T, std::min(old, x)) \
    ATOMIC_OF(atomicMax, T, std::max(old, x))
ATOMIC_EXTREMES(int)
ATOMIC_EXTREMES(unsigned)
ATOMIC_EXTREMES(long long)
ATOMIC_EXTREMES(unsigned long long)
ATOMIC_OF(atomicAdd, int, old + x)
ATOMIC_OF(atomicAdd, unsigned, old + x)
ATOMIC_OF(atomicAdd, unsigned long long, old + x)

#define BITCAST(name, To, From) \
    To name(From x) { return __builtin_bit_cast(To, x); }
BITCAST(__float_as_uint, unsigned, float)
BITCAST(__uint_as_float, float, unsigned)
BITCAST(__double_as_longlong, long long, double)
BITCAST(__longlong_as_double, double, long long)

int __popc(unsigned x) { return __builtin_popcount(x); }
unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }

// The nearest 16-bit float with that many bits of fraction, ties to even.
static unsigned narrowed(double x, int fraction) {
    if (isnan(x)) return 0x7fff;
    int bias = (1 << (14 - fraction)) - 1, exponent = std::max(ilogb(x), 1 - bias);
    unsigned sign = signbit(x) ? 0x8000 : 0, infinity = (2 * bias + 1) << fraction;
    if (exponent > bias) return sign | infinity;
    // A significand that rounds up to the next power of two carries into the exponent.
    return sign | (((exponent + bias - 1) << fraction) +
                   unsigned(rint(ldexp(fabs(x), fraction - exponent))));
}

constexpr int HALF = 10, BRAIN = 7;
static const float CANONICAL_NAN = __builtin_bit_cast(float, 0x7fffffff);

namespace ptx {
void cvt_f32_f16(float& to, unsigned short bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    float size = exponent == 31
                     ? INFINITY
                     : ldexpf(exponent ? fraction + 1024 : fraction, std::max(exponent, 1) - 25);
    to = exponent == 31 && fraction ? CANONICAL_NAN : bits >> 15 ? -size : size;
}
void cvt_rn_f16_f32(unsigned short& to, float x) { to = narrowed(x, HALF); }
void cvt_rn_bf16x2_f32(unsigned& to, float high, float low) {
    to = narrowed(high, BRAIN) << 16 | narrowed(low, BRAIN);
}
}  // namespace ptx
