// CUDA's built-in functions, as its Math API and the PTX manual define them.
#include <math.h>

// Of floats, these are fmin and fmax: a NaN loses.
#define EXTREMES(T)                                     \
    T min(T a, T b) { return a < b || b != b ? a : b; } \
    T max(T a, T b) { return a > b || b != b ? a : b; }
EACH_WORD(EXTREMES)

#define UPDATE(T, result)                                \
    {                                                    \
        check(at, sizeof(T), sizeof(T), ATOMIC, CALLER); \
        T old = *at;                                     \
        *at = result;                                    \
        return old;                                      \
    }
#define ATOMIC_OF(name, T, result) T name(T* at, T x) UPDATE(T, result)
#define ATOMIC_EXTREMES(T)               \
    ATOMIC_OF(atomicMin, T, min(old, x)) \
    ATOMIC_OF(atomicMax, T, max(old, x))
#define ATOMIC_SWAP(T) T atomicCAS(T* at, T expected, T x) UPDATE(T, old == expected ? x : old)
#define ATOMICS(T)                   \
    ATOMIC_OF(atomicAdd, T, old + x) \
    ATOMIC_OF(atomicExch, T, x)      \
    ATOMIC_EXTREMES(T)               \
    ATOMIC_OF(atomicAnd, T, old & x)  \
    ATOMIC_OF(atomicOr, T, old | x)  \
    ATOMIC_OF(atomicXor, T, old ^ x) \
    ATOMIC_SWAP(T)
EACH_ATOMIC(ATOMICS)
ATOMIC_EXTREMES(long long)
ATOMIC_SWAP(unsigned short)
ATOMIC_OF(atomicInc, unsigned, old >= x ? 0 : old + 1)
ATOMIC_OF(atomicExch, float, x)
ATOMIC_OF(atomicAdd, double, old + x)

static float flushed(float x) { return fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; }
// On global memory, a GPU's atomic sum of floats flushes subnormals whatever the options say.
ATOMIC_OF(atomicAdd, float, flushed(flushed(old) + flushed(x)))

float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
float __fadd_rn(float a, float b) { return a + b; }
float __fmul_rn(float a, float b) { return a * b; }
float __fdiv_rn(float a, float b) { return a / b; }
float __fsqrt_rn(float x) { return sqrtf(x); }
float __frcp_rn(float x) { return 1 / x; }
double __fma_rn(double a, double b, double c) { return fma(a, b, c); }
double __dsqrt_rn(double x) { return sqrt(x); }

#define BITCAST(name, To, From) \
    To name(From x) { return __builtin_bit_cast(To, x); }
BITCAST(__float_as_int, int, float)
BITCAST(__float_as_uint, unsigned, float)
BITCAST(__int_as_float, float, int)
BITCAST(__uint_as_float, float, unsigned)
BITCAST(__double_as_longlong, long long, double)
BITCAST(__longlong_as_double, double, long long)

int __popc(unsigned x) { return __builtin_popcount(x); }
int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
int __clz(int x) { return x ? __builtin_clz(x) : 32; }
int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
int __ffs(int x) { return __builtin_ffs(x); }
int __mulhi(int a, int b) { return int64_t(a) * b >> 32; }
unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}

unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
    uint64_t bytes = uint64_t(high) << 32 | low;
    unsigned result = 0;
    for (int k = 0; k < 4; k++) result |= (bytes >> 8 * (selectors >> 4 * k & 7) & 255) << 8 * k;
    return result;
}

template <class Byte>
static unsigned dot_of_bytes(unsigned a, unsigned b, unsigned total) {
    for (int shift = 0; shift < 32; shift += 8) total += Byte(a >> shift) * Byte(b >> shift);
    return total;
}
int __dp4a(int a, int b, int total) { return dot_of_bytes<int8_t>(a, b, total); }
unsigned __dp4a(unsigned a, unsigned b, unsigned total) {
    return dot_of_bytes<uint8_t>(a, b, total);
}

// The nearest 16-bit float with that many bits of fraction, ties to even.
static unsigned narrowed(double x, int fraction) {
    if (isnan(x)) return 0x7fff;
    int bias = (1 << (14 - fraction)) - 1, exponent = max(ilogb(x), 1 - bias);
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
                     : ldexpf(exponent ? fraction + 1024 : fraction, max(exponent, 1) - 25);
    to = exponent == 31 && fraction ? CANONICAL_NAN : bits >> 15 ? -size : size;
}
void cvt_rn_f16_f32(unsigned short& to, float x) { to = narrowed(x, HALF); }
void cvt_rn_f16_f64(unsigned short& to, double x) { to = narrowed(x, HALF); }
void cvt_rn_bf16_f32(unsigned short& to, float x) { to = narrowed(x, BRAIN); }
void cvt_rn_f16x2_f32(unsigned& to, float high, float low) {
    to = narrowed(high, HALF) << 16 | narrowed(low, HALF);
}
void cvt_rn_bf16x2_f32(unsigned& to, float high, float low) {
    to = narrowed(high, BRAIN) << 16 | narrowed(low, BRAIN);
}
void max_NaN_f32(float& to, float a, float b) {
    to = isunordered(a, b) ? CANONICAL_NAN : a > b || (a == b && signbit(b)) ? a : b;
}
void min_NaN_f32(float& to, float a, float b) {
    to = isunordered(a, b) ? CANONICAL_NAN : a < b || (a == b && signbit(a)) ? a : b;
}
void ex2_approx_ftz_f32(float& to, float x) { to = flushed(exp2f(flushed(x))); }
}  // namespace ptx
