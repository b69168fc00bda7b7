// The most that this CPU can read and multiply. floor.py builds it with -march=native and checks each result.
#include <stdint.h>

#if defined(__AVX512F__)
#include <immintrin.h>
enum { kVectorBytes = 64, kChains = 16 };
#elif defined(__AVX__)
enum { kVectorBytes = 32, kChains = 12 };
#else
enum { kVectorBytes = 16, kChains = 12 };
#endif

typedef float Floats __attribute__((vector_size(kVectorBytes)));
enum { kLanes = kVectorBytes / sizeof(float), kLine = 64, kPrefetchBytes = 8192 };

static double total(Floats sums) {
  double sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  return sum;
}

// Adds up the floats of `runs` runs, which start at `offsets`. One more offset follows, for the prefetches.
double sumRuns(const char* data, const int64_t* offsets, int64_t runs, int64_t runBytes, int threads) {
  double sum = 0;
#pragma omp parallel for num_threads(threads) schedule(static) reduction(+ : sum)
  for (int64_t run = 0; run < runs; ++run) {
    const char *current = data + offsets[run], *next = data + offsets[run + 1];
    Floats sums = {0};
    for (int64_t line = 0; line < runBytes; line += kLine) {
      const int64_t ahead = line + kPrefetchBytes;
      __builtin_prefetch(ahead < runBytes ? current + ahead : next + ahead - runBytes);
      const Floats* vectors = (const Floats*)(current + line);
      Floats lineSum = vectors[0];
      for (int vector = 1; vector < kLine / kVectorBytes; ++vector) lineSum += vectors[vector];
      sums += lineSum;
    }
    sum += total(sums);
  }
  return sum;
}

static inline Floats multiplyAdd(Floats sum, Floats ones, int bfloat16) {
#ifdef __AVX512BF16__
  if (bfloat16) return _mm512_dpbf16_ps(sum, (__m512bh)ones, (__m512bh)ones);
#endif
  return sum + ones * ones;
}

static inline double countProducts(int steps, Floats ones, int bfloat16) {
  Floats sums[kChains];
  double count = 0;
  // Different starts, so that the compiler cannot merge the chains; and it cannot know `ones`, so it cannot hoist.
  for (int chain = 0; chain < kChains; ++chain) sums[chain] = (Floats){0} + (float)chain;
  for (int step = 0; step < steps; ++step) {
#pragma GCC unroll 16
    for (int chain = 0; chain < kChains; ++chain) {
#ifdef __x86_64__
      __asm__ volatile("" : "+v"(ones));
#elif defined(__aarch64__)
      __asm__ volatile("" : "+w"(ones));
#endif
      sums[chain] = multiplyAdd(sums[chain], ones, bfloat16);
    }
  }
  for (int chain = 0; chain < kChains; ++chain) count += total(sums[chain] - (float)chain);
  return count;
}

// Adds 1 x 1 over and over, so the result is the number of multiply-adds that were really done.
double multiplyOnes(int steps, int bfloat16, int threads) {
  Floats ones = (Floats){0} + 1;
#ifdef __AVX512BF16__
  if (bfloat16) ones = (Floats)_mm512_set1_epi16(0x3f80);
#endif
  double count = 0;
#pragma omp parallel num_threads(threads) reduction(+ : count)
  count += bfloat16 ? countProducts(steps, ones, 1) : countProducts(steps, ones, 0);
  return count;
}
