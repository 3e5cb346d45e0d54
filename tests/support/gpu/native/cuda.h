// What NVRTC gives a source that includes nothing. Every kernel pays to parse this, so it holds
// declarations alone. A source that calls anything else fails to compile.
#pragma once

#define __global__
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// The alignment leaves a gap after each array, in which an access is caught.
#define __shared__ static __attribute__((aligned(1 << 14)))

typedef __SIZE_TYPE__ size_t;

// g++ does not report a structure that goes straight between memory and a call, as its argument or
// its result. So what makes or moves vectors here is a macro.
#define VECTORS(name, T)                                \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };  \
    struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; };
VECTORS(char, signed char) VECTORS(uchar, unsigned char) VECTORS(short, short)
VECTORS(ushort, unsigned short) VECTORS(int, int) VECTORS(uint, unsigned) VECTORS(float, float)
VECTORS(longlong, long long) VECTORS(ulonglong, unsigned long long) VECTORS(double, double)
#undef VECTORS
#define make_int2(...) (int2{__VA_ARGS__})
#define make_int4(...) (int4{__VA_ARGS__})
#define make_uint2(...) (uint2{__VA_ARGS__})
#define make_uint4(...) (uint4{__VA_ARGS__})
#define make_float2(...) (float2{__VA_ARGS__})
#define make_float4(...) (float4{__VA_ARGS__})
#define make_double2(...) (double2{__VA_ARGS__})

struct uint3 { unsigned x, y, z; };
#ifndef EMULATOR
extern const uint3 threadIdx, blockIdx, blockDim, gridDim;
#endif
constexpr int warpSize = 32;

// Threads working together.

void __syncthreads();
int __syncthreads_count(int), __syncthreads_and(int), __syncthreads_or(int);
void __syncwarp(unsigned mask = ~0u);
void __threadfence(), __threadfence_block(), __trap();
unsigned __ballot_sync(unsigned, int);
int __any_sync(unsigned, int), __all_sync(unsigned, int);

#define EACH_WORD(F)                           \
    F(int) F(unsigned) F(long) F(unsigned long) \
    F(long long) F(unsigned long long) F(float) F(double)
#define SHUFFLES(T)                                                                \
    T __shfl_sync(unsigned, T, int, int = 32), __shfl_xor_sync(unsigned, T, int, int = 32),  \
      __shfl_up_sync(unsigned, T, unsigned, int = 32),                             \
      __shfl_down_sync(unsigned, T, unsigned, int = 32), min(T, T), max(T, T);     \
    unsigned __match_any_sync(unsigned, T);
EACH_WORD(SHUFFLES)
#undef SHUFFLES

#define EACH_ATOMIC(F) F(int) F(unsigned) F(unsigned long long)
#define ATOMICS(T)                                                                 \
    T atomicAdd(T*, T), atomicExch(T*, T), atomicMin(T*, T), atomicMax(T*, T),     \
      atomicAnd(T*, T), atomicOr(T*, T), atomicXor(T*, T), atomicCAS(T*, T, T);
EACH_ATOMIC(ATOMICS)
#undef ATOMICS
float atomicAdd(float*, float), atomicExch(float*, float);
double atomicAdd(double*, double);
long long atomicMin(long long*, long long), atomicMax(long long*, long long);
unsigned atomicInc(unsigned*, unsigned);
unsigned short atomicCAS(unsigned short*, unsigned short, unsigned short);

// Memory.

#define __ldg(...) (*(__VA_ARGS__))
#define __ldcg __ldg
#define __ldcs __ldg
#define __stcs(to, ...) (*(to) = (__VA_ARGS__))
void* checked_memcpy(void*, const void*, size_t);
#ifndef EMULATOR
#define memcpy checked_memcpy
#endif

// Arithmetic.

#ifndef EMULATOR
extern "C" {
float sqrtf(float), fabsf(float), floorf(float), ceilf(float), truncf(float), rintf(float),
    nearbyintf(float), expf(float), exp2f(float), logf(float), log2f(float), fminf(float, float),
    fmaxf(float, float), copysignf(float, float), fmaf(float, float, float);
double sqrt(double), fabs(double), floor(double), ceil(double), trunc(double), rint(double),
    nearbyint(double), exp(double), exp2(double), log(double), log2(double), fmin(double, double),
    fmax(double, double), copysign(double, double), fma(double, double, double);
}
#endif
float __fmaf_rn(float, float, float), __fadd_rn(float, float), __fmul_rn(float, float),
    __fdiv_rn(float, float), __fsqrt_rn(float), __frcp_rn(float);
double __fma_rn(double, double, double), __dsqrt_rn(double);

int __float_as_int(float);
unsigned __float_as_uint(float);
float __int_as_float(int), __uint_as_float(unsigned);
long long __double_as_longlong(double);
double __longlong_as_double(long long);

int __popc(unsigned), __popcll(unsigned long long), __clz(int), __clzll(long long), __ffs(int);
unsigned __umulhi(unsigned, unsigned), __byte_perm(unsigned, unsigned, unsigned);
unsigned long long __umul64hi(unsigned long long, unsigned long long);
int __mulhi(int, int), __dp4a(int, int, int);
unsigned __dp4a(unsigned, unsigned, unsigned);

// A statement of inline PTX becomes a call of the function that is named after its instruction.
namespace ptx {
void cvt_f32_f16(float&, unsigned short);
void cvt_rn_f16_f32(unsigned short&, float), cvt_rn_f16_f64(unsigned short&, double);
void cvt_rn_bf16_f32(unsigned short&, float);
void cvt_rn_f16x2_f32(unsigned&, float, float), cvt_rn_bf16x2_f32(unsigned&, float, float);
void max_NaN_f32(float&, float, float), min_NaN_f32(float&, float, float);
void ex2_approx_ftz_f32(float&, float);
}

// Calls a kernel with the words that a launch was given.
template <int... I> struct Positions {
    template <class... T>
    __attribute__((no_sanitize("thread", "undefined")))
    static void call(void (*kernel)(T...), long long* words) {
        static_assert(((sizeof(T) == 8) && ...), "each parameter of a kernel is eight bytes");
        kernel(*(T*)(words + I)...);
    }
};
