// What Tarry's kernels use of CUDA. Every kernel pays to parse this, so it holds declarations
// alone. A source that calls anything else fails to compile.
#pragma once

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// The alignment leaves a gap after each array, in which an access is caught.
#define __shared__ static __attribute__((aligned(1 << 14)))

struct uint3 { unsigned x, y, z; };
#ifndef EMULATOR
extern const uint3 threadIdx, blockIdx, blockDim, gridDim;
#endif
constexpr int warpSize = 32;

// Threads working together.

void __syncthreads();
unsigned __ballot_sync(unsigned, int);

#define EACH_WORD(F) F(int) F(unsigned) F(long long) F(unsigned long long) F(float) F(double)
#define SHUFFLES(T)                                                                         \
    T __shfl_sync(unsigned, T, int, int = 32), __shfl_xor_sync(unsigned, T, int, int = 32), \
      __shfl_up_sync(unsigned, T, unsigned, int = 32);
EACH_WORD(SHUFFLES)
#undef SHUFFLES

// None takes floats, whose sum would depend on the order of the threads.
#define ATOMIC_EXTREMES(T) T atomicMin(T*, T), atomicMax(T*, T);
ATOMIC_EXTREMES(int) ATOMIC_EXTREMES(unsigned)
ATOMIC_EXTREMES(long long) ATOMIC_EXTREMES(unsigned long long)
#undef ATOMIC_EXTREMES
int atomicAdd(int*, int);
unsigned atomicAdd(unsigned*, unsigned);
unsigned long long atomicAdd(unsigned long long*, unsigned long long);

// Arithmetic. Each of these has one right answer, so the host's library gives a GPU's bits.

#ifndef EMULATOR
extern "C" {
float sqrtf(float), fabsf(float), floorf(float), ceilf(float), truncf(float), rintf(float),
    copysignf(float, float), fmaf(float, float, float);
double sqrt(double), fabs(double), floor(double), ceil(double), trunc(double), rint(double),
    copysign(double, double), fma(double, double, double);
}
#endif

unsigned __float_as_uint(float);
float __uint_as_float(unsigned);
long long __double_as_longlong(double);
double __longlong_as_double(long long);

int __popc(unsigned);
unsigned __umulhi(unsigned, unsigned);

// A statement of inline PTX becomes a call of the function that is named after its instruction.
namespace ptx {
void cvt_f32_f16(float&, unsigned short), cvt_rn_f16_f32(unsigned short&, float);
void cvt_rn_bf16x2_f32(unsigned&, float, float);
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
