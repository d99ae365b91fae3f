// Enough of CUDA C for g++ to build CuPy's kernels and ours. launch.cpp runs them.
#include <assert.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <initializer_list>
#include <tuple>
#include <type_traits>
#include <utility>

#define __device__
#define __host__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __shared__ static
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))

struct dim3 { unsigned x, y, z; };
const int warpSize = 32;

extern "C" {
extern dim3 threadIdx, blockIdx, blockDim, gridDim;
extern char* dynamic_shared;
extern uint64_t shuffled[];
extern const char* fault;
void wait_for_warp();
void wait_for_block();
}

inline void __syncthreads() { wait_for_block(); }
inline void __syncwarp(unsigned = 0) { wait_for_warp(); }

inline int thread_number() { return threadIdx.y * blockDim.x + threadIdx.x; }
inline int lane_number() { return thread_number() % warpSize; }

template <class T> T from_lane(T value, int lane) {
  memcpy(shuffled + thread_number(), &value, sizeof value);
  wait_for_warp();
  if (0 <= lane && lane < warpSize) memcpy(&value, shuffled + thread_number() - lane_number() + lane, sizeof value);
  wait_for_warp();
  return value;
}
template <class T> T __shfl_sync(unsigned, T v, int lane, int = 32) { return from_lane(v, lane); }
template <class T> T __shfl_xor_sync(unsigned, T v, int mask, int = 32) { return from_lane(v, lane_number() ^ mask); }
template <class T> T __shfl_up_sync(unsigned, T v, int by, int = 32) { return from_lane(v, lane_number() - by); }
template <class T> T __shfl_down_sync(unsigned, T v, int by, int = 32) { return from_lane(v, lane_number() + by); }

// Only one thread runs at a time, so anything is atomic.
template <class T, class U> T atomicAdd(T* at, U value) { return std::exchange(*at, *at + value); }

template <class A, class B, class C = decltype(A() + B())> C min(A a, B b) {
  if constexpr (std::is_floating_point_v<C>) return fmin(C(a), C(b));
  else return C(a) < C(b) ? C(a) : C(b);
}
template <class A, class B, class C = decltype(A() + B())> C max(A a, B b) {
  if constexpr (std::is_floating_point_v<C>) return fmax(C(a), C(b));
  else return C(a) > C(b) ? C(a) : C(b);
}

template <class To, class From> To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}
inline float __int_as_float(int bits) { return same_bits<float>(bits); }
inline int __float_as_int(float value) { return same_bits<int>(value); }
inline double __longlong_as_double(long long bits) { return same_bits<double>(bits); }
inline int __double2hiint(double value) { return same_bits<long long>(value) >> 32; }
inline int __double2loint(double value) { return same_bits<long long>(value); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __ffsll(long long bits) { return __builtin_ffsll(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }

// CuPy's templates name this type, but nothing here computes with it.
template <class T> struct complex { complex(T = 0, T = 0); T real() const; T imag() const; };
namespace thrust { using ::complex; }

struct float16 {
  _Float16 value;
  float16(float given = 0) : value(given) {}
  operator float() const { return value; }
};

#define CUPY_JIT_MODE
#include <cupy/carray.cuh>

template <class T, int dimensions, bool contiguous, bool narrow, int core = 0>
struct CheckedArray : CArray<T, dimensions, contiguous, narrow, core> {
  using Unchecked = CArray<T, dimensions, contiguous, narrow, core>;
  CheckedArray(const Unchecked& array) : Unchecked(array) {}
  T& operator[](ptrdiff_t at) {
    static T nowhere;
    if (0 <= at && at < this->size()) return Unchecked::operator[](at);
    fault = "an index lies outside its array";
    return nowhere = T();
  }
};

template <class... Types, size_t... at>
void call(void (*kernel)(Types...), void** arguments, std::index_sequence<at...>) {
  kernel(*(std::remove_cv_t<Types>*)arguments[at]...);
}
template <class... Types> void call(void (*kernel)(Types...), void** arguments) {
  call(kernel, arguments, std::index_sequence_for<Types...>{});
}
