// Plain loops that reach a core's limits. cpu_limits.py compiles them for the machine at hand.
#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

enum { CACHE_LINE_BYTES = 64, PREFETCH_BYTES = 512, NUM_ACCUMULATORS = 12 };

// Reads one word of every cache line, as several sequential streams that take turns.
long read_memory(const char* data, long num_bytes, long num_streams) {
  const long stream_bytes = num_bytes / num_streams / CACHE_LINE_BYTES * CACHE_LINE_BYTES;
  long sum = 0;
  for (long offset = 0; offset < stream_bytes; offset += CACHE_LINE_BYTES) {
    for (long stream = 0; stream < num_streams; ++stream) {
      const char* line = data + stream * stream_bytes + offset;
      __builtin_prefetch(line + PREFETCH_BYTES);
      sum += *(const long*)line;
    }
  }
  return sum;
}

// Runs independent chains of float32 multiply-adds, and returns how many it made.
long multiply_add(long num_rounds) {
  typedef float Vector __attribute__((vector_size(VECTOR_BYTES)));
  volatile Vector opaque = {1};  // keeps the compiler from folding the loop away
  const Vector x = opaque;

  Vector accumulators[NUM_ACCUMULATORS];
#pragma GCC unroll 16
  for (int i = 0; i < NUM_ACCUMULATORS; ++i) accumulators[i] = opaque;

  for (long round = 0; round < num_rounds; ++round) {
#pragma GCC unroll 16
    for (int i = 0; i < NUM_ACCUMULATORS; ++i) accumulators[i] = accumulators[i] * x + x;
  }

#pragma GCC unroll 16
  for (int i = 0; i < NUM_ACCUMULATORS; ++i) opaque = accumulators[i];
  return num_rounds * NUM_ACCUMULATORS * (VECTOR_BYTES / sizeof(float));
}
