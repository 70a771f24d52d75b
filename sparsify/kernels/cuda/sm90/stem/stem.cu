// A convolution of a few channels, its elementwise steps and its max-pool, as one kernel.
//
// A block is one warpgroup, which keeps 64 filters in registers and walks down a strip of the
// output, a row at a time. Input rows pass through a ring in shared memory, as planes with one
// 16-byte unit for each output column. The tensor cores read a tap by starting that many units
// along a plane, so nothing is copied once for each tap. units.py says what the planes hold.
//
// An 8-bit layer's whole numbers are multiplied as 16-bit floats, whose sums are as exact. That
// takes any zero point, and the time goes to the epilogue anyway.
//
// `Program` in program.py defines the capitalised names that are not defined here.

constexpr u32 THREADS = 128, PLANE_BYTES = 16 * THREADS;
constexpr u32 ROW_BYTES = PLANES * PLANE_BYTES, RING_ROWS = FILTER_ROWS + STRIDE_H;
constexpr u32 RESULT_PIXEL_BYTES = 64 * itemsize(RECIPE.output);
constexpr u32 RESULT_BYTES = STAGED ? PIXELS * RESULT_PIXEL_BYTES : 0;
constexpr int OCTETS = PIXELS / 8 / FOLDS;  // of pixels, that one warp finishes
constexpr int PRODUCTS = FILTER_ROWS * ROW_STEPS;
constexpr int ROWS_AT_ONCE = 48 / (STRIDE_W * CHANNELS);

// Mirrors `Arguments` in arguments.py.
struct Arguments {
  const char* input;
  char* output;
  const uint4* weights;   // [filter block][filter row][step][thread]
  const float2* vectors;  // [filter block][step of the epilogue][pair of filters]
  long long image_bytes, channel_bytes, row_bytes, column_bytes;  // the input's strides
  int height, width, top, left;
  int sum_rows, sum_columns, pool_top, pool_left;  // of the convolution's output, and its padding
  int out_rows, out_columns, out_pixel_bytes, filters;
  u32 tile_columns, column_tiles;
  u32 block_rows, longer_blocks;  // output rows of a block, and how many blocks take one more
  u32 padding;                    // the bits of an input that stands for 0
  float in_gain, in_zero, in_least, in_most;  // from an input to an 8-bit layer's whole numbers
  Numbers numbers;
};

// ---- The input

struct f16 { u16 bits; };
struct bf16 { u16 bits; };
typedef signed char s8;

DEVICE float as_float(u8*, u32 raw) { return raw; }
DEVICE float as_float(s8*, u32 raw) { return (s8)raw; }
DEVICE float as_float(float*, u32 raw) { return __uint_as_float(raw); }
DEVICE float as_float(bf16*, u32 raw) { return __uint_as_float(raw << 16); }
DEVICE float as_float(f16*, u32 raw) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((u16)raw));
  return x;
}

DEVICE u32 load_or(u32 raw, bool exists, const char* address) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p ld.global.u%3 %0, [%2];}"
               : "+r"(raw) : "r"((u32)exists), "l"(address), "n"(8 * sizeof(INPUT)) : "memory");
  return raw;
}

DEVICE void store_unit(u32 address, u32 x, u32 y, u32 z, u32 w) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};"
               ::"r"(address), "r"(x), "r"(y), "r"(z), "r"(w) : "memory");
}

DEVICE u32 quantise_pair(const Arguments& a, float low, float high) {
  constexpr float WHOLE = 12582912.0f;
  const float shift = WHOLE + a.in_zero;
  u32 pair = round_pair(fmaf(low, a.in_gain, WHOLE) - shift, fmaf(high, a.in_gain, WHOLE) - shift);
  asm("max." ELEMENT "x2 %0, %0, %1; min." ELEMENT "x2 %0, %0, %2;" : "+r"(pair)
      : "r"(round_pair(a.in_least, a.in_least)), "r"(round_pair(a.in_most, a.in_most)));
  return pair;
}

// A thread's pixels of one input row, as they were loaded: converting would wait for them.
struct Pixels {
  u32 raw[STRIDE_W][CHANNELS];

  DEVICE u32 word(const Arguments& a, int pixel, int index) const {
    if (2 * index >= CHANNELS) return 0;
    const u32 low = raw[pixel][2 * index];
    const u32 high = 2 * index + 1 < CHANNELS ? raw[pixel][2 * index + 1] : 0;
    const float2 x = {as_float((INPUT*)0, low), as_float((INPUT*)0, high)};
    if (QUANTISES) return quantise_pair(a, x.x, x.y);
    return CONVERTS ? round_pair(x.x, x.y) : __byte_perm(low, high, 0x5410);
  }

  DEVICE void store(const Arguments& a, u32 row) const {
    const auto word = [&](int pixel, int index) { return this->word(a, pixel, index); };
    const u32 unit = row + threadIdx.x * 16;
    if (PAIRED) {
      store_unit(unit, word(0, 0), word(0, 1), word(STRIDE_W - 1, 0), word(STRIDE_W - 1, 1));
      store_unit(unit + PLANE_BYTES, word(0, 0), word(0, 1), 0, 0);
      return;
    }
#pragma unroll
    for (int i = 0; i < STRIDE_W; i++)
      store_unit(unit + i * PLANE_BYTES, word(i, 0), word(i, 1), word(i, 2), word(i, 3));
  }
};

// Reads a thread's columns of the input, row after row.
struct Reader {
  const char* address;
  int row;
  u32 heights[STRIDE_W];  // 0 for a column that is padding, or that no tap reads

  DEVICE Reader(const Arguments& a, Corner at) : row(at.row * STRIDE_H - a.top) {
    const int column = (at.column + (int)threadIdx.x) * STRIDE_W - a.left;
    address = a.input + at.image * a.image_bytes + row * a.row_bytes + column * a.column_bytes;
#pragma unroll
    for (int i = 0; i < STRIDE_W; i++)
      heights[i] = threadIdx.x < PIXELS + HALO && u32(column + i) < a.width ? a.height : 0;
  }

  DEVICE void read(const Arguments& a, Pixels& pixels) {
#pragma unroll
    for (int channel = 0; channel < CHANNELS; channel++)
#pragma unroll
      for (int i = 0; i < STRIDE_W; i++)
        pixels.raw[i][channel] = load_or(
            sizeof(INPUT) == 1 ? a.padding : 0, u32(row) < heights[i],
            address + (channel * a.channel_bytes + i * a.column_bytes));
    row++, address += a.row_bytes;
  }
};

// ---- The products

DEVICE u32 wrapped(u32 slot) { return slot < RING_ROWS ? slot : slot - RING_ROWS; }

DEVICE void multiply(float (&sums)[PIXELS / 2], const uint4 (&weights)[PRODUCTS],
                     u32 ring, u32 first_slot) {
  // A step's first unit, and above it the distance to its second. Unswizzled 8x8 matrices may
  // start at any unit, and may overlap.
  constexpr u32 steps[] = STEP_DESCRIPTORS;
  begin_products();
#pragma unroll
  for (int i = 0; i < PRODUCTS; i++) {
    const u32 row = wrapped(first_slot + i / ROW_STEPS) * (ROW_BYTES / 16);
    const u64 descriptor = 8ull << 32 | descriptor_address(ring) + row + steps[i % ROW_STEPS];
    asm volatile("{.reg .pred add; setp.ne.u32 add, " OPERAND_5 ", 0;"
                 "wgmma.mma_async.sync.aligned." SHAPE ".f32." ELEMENT "." ELEMENT
                 " {" SUM_REGISTERS "}, {" OPERAND_0 ", " OPERAND_1 ", " OPERAND_2 ", " OPERAND_3
                 "}, " OPERAND_4 ", add, 1, 1, 0;}"
                 : SUM_OPERANDS(sums)
                 : "r"(weights[i].x), "r"(weights[i].y), "r"(weights[i].z), "r"(weights[i].w),
                   "l"(descriptor), "r"(i));
  }
  commit_products();
}

// ---- The epilogue. A `Pair` is one pixel of a thread's two filters, in the output's type.

#if WIDE_OUTPUT
typedef float2 Pair;
DEVICE Pair make_pair(float low, float high, Activation last) {
  return {activate(low, last, 0, 0), activate(high, last, 0, 0)};
}
DEVICE Pair maximum(Pair x, Pair y) { return {maximum(x.x, y.x), maximum(x.y, y.y)}; }
DEVICE Pair from_lane(Pair x, int lane) {
  return {__shfl_sync(~0u, x.x, lane, 4), __shfl_sync(~0u, x.y, lane, 4)};
}
DEVICE void store_if(bool condition, void* address, Pair pair) {
  if (condition) *(Pair*)address = pair;
}
#elif BYTE_OUTPUT
// To be pooled, each byte moves to the top of a half-word: those have a maximum in hardware.
struct Pair { u32 bits; };
DEVICE Pair make_pair(float low, float high, Activation) {
  const u32 bytes = round_bytes(RECIPE.output, low, high);
  return {POOL ? __byte_perm(bytes, 0, 0x1404) : bytes};
}
DEVICE Pair maximum(Pair x, Pair y) {
  if (RECIPE.output == Type::u8) asm("max.u16x2 %0, %0, %1;" : "+r"(x.bits) : "r"(y.bits));
  else asm("max.s16x2 %0, %0, %1;" : "+r"(x.bits) : "r"(y.bits));
  return x;
}
DEVICE Pair from_lane(Pair x, int lane) { return {__shfl_sync(~0u, x.bits, lane, 4)}; }
DEVICE void store_if(bool condition, void* address, Pair pair) {
  store_if(condition, address, (u16)__byte_perm(pair.bits, 0, 0x4431));
}
DEVICE void stage(u32 address, Pair pair) {
  asm volatile("st.shared.u16 [%0], %1;" ::"r"(address), "h"((u16)pair.bits) : "memory");
}
#else
typedef u32 Pair;
DEVICE void stage(u32 address, Pair pair) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(pair) : "memory");
}
DEVICE Pair make_pair(float low, float high, Activation last) {
  return round_pair(low, high, last);
}
DEVICE Pair from_lane(Pair x, int lane) { return __shfl_sync(~0u, x, lane, 4); }
#endif

constexpr u32 PAIR_BYTES = BYTE_OUTPUT ? 2 : sizeof(Pair);

DEVICE Pair lowest() {
#if BYTE_OUTPUT
  return {RECIPE.output == Type::u8 ? 0 : 0x80008000};
#else
  return make_pair(__uint_as_float(0xff800000), __uint_as_float(0xff800000), Activation::identity);
#endif
}

// With 32 filters or fewer, the last two warps hold them again, and finish the later pixels.
DEVICE u32 own_pair() { return threadIdx.x / 4 % (32 / FOLDS); }
DEVICE u32 own_fold() { return threadIdx.x / (THREADS / FOLDS); }
DEVICE int own_pixel() { return own_fold() * 8 * OCTETS + threadIdx.x % 4 * 2; }

struct Epilogue {
  float vectors[2][VECTORS];

  DEVICE Pair pair(const Arguments& a, const float (&sums)[PIXELS / 2], int octet,
                   int pixel) const {
    float values[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const int place = 4 * octet + 2 * i + pixel;
      float x = FOLDS > 1 && own_fold() ? sums[place + 4 * OCTETS * (FOLDS - 1)] : sums[place];
      const float (&vector)[VECTORS] = vectors[i];
      STEPS;
      values[i] = BYTE_OUTPUT ? finished(RECIPE, a.numbers, x, 0, 0) : x;
    }
    return make_pair(values[0], values[1], LAST_ACTIVATION);
  }

  // The maxima along a row, for windows that start at every other column from `column`.
  template <bool MAY_OVERHANG>
  DEVICE void pool_across(const Arguments& a, const float (&sums)[PIXELS / 2], int row, int column,
                          Pair (&maxima)[OCTETS]) const {
    const int own_column = column + own_pixel();
    int room = PIXELS;
    if (MAY_OVERHANG) room = u32(row) < a.sum_rows ? a.sum_columns - own_column : 0;
    Pair next = lowest();
#pragma unroll
    for (int octet = OCTETS - 1; octet >= 0; octet--) {
      const bool is_padding = octet == 0 && own_column < 0;
      const Pair even = 8 * octet < room && !is_padding ? pair(a, sums, octet, 0) : lowest();
      const Pair odd = 8 * octet + 1 < room ? pair(a, sums, octet, 1) : lowest();
      maxima[octet] = maximum(even, odd);
      if (POOL == 3) {
        const Pair third = from_lane(threadIdx.x % 4 ? even : next, threadIdx.x + 1);
        maxima[octet] = maximum(maxima[octet], third);
        next = even;
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
ENTRY_POINT(const __grid_constant__ TensorMap output, const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) char shared[];
  const u32 results = __cvta_generic_to_shared(shared), ring = results + 2 * RESULT_BYTES;
  const u32 filter = blockIdx.y * 64 + 2 * own_pair();
  const bool copies = STAGED && threadIdx.x == 0;

  uint4 weights[PRODUCTS];
#pragma unroll
  for (int i = 0; i < PRODUCTS; i++)
    weights[i] = __ldg(a.weights + (blockIdx.y * PRODUCTS + i) * THREADS + threadIdx.x);
  Epilogue epilogue;
#pragma unroll
  for (int i = 0; i < VECTORS; i++) {
    const float2 values = __ldg(a.vectors + (blockIdx.y * VECTORS + i) * 32 + own_pair());
    epilogue.vectors[0][i] = values.x, epilogue.vectors[1][i] = values.y;
  }
#pragma unroll
  for (int slot = 0; slot < RING_ROWS * (PLANES > STRIDE_W); slot++)
    store_unit(ring + slot * ROW_BYTES + STRIDE_W * PLANE_BYTES + threadIdx.x * 16, 0, 0, 0, 0);
  if (copies) prefetch(output);
  await_previous_kernel();
  admit_next_kernel();

  // The blocks share out the rows of all strips, laid end to end.
  u32 done = blockIdx.x * a.block_rows + min(blockIdx.x, a.longer_blocks);
  const u32 end = done + a.block_rows + (blockIdx.x < a.longer_blocks);
  u32 staged = 0;  // which half of `results` holds the latest row
  while (done < end) {
    const u32 strip = done / a.out_rows, first_row = done % a.out_rows;
    const int rows = min(a.out_rows - first_row, end - done);
    const int image = strip / a.column_tiles;
    const int first_column = strip % a.column_tiles * a.tile_columns;
    done += rows;
    Corner at{image, first_column, (int)first_row};  // of the sums
    if (POOL) at.column = 2 * at.column - a.pool_left, at.row = 2 * at.row - a.pool_top;

    const int own_column = POOL ? threadIdx.x % 4 : own_pixel();
    const int room = filter < a.filters
        ? min((int)a.tile_columns, a.out_columns - first_column) - own_column : 0;
    char* target = a.output + filter / 2 * PAIR_BYTES + a.out_pixel_bytes *
        (((u64)image * a.out_rows + first_row) * a.out_columns + first_column + own_column);
    const auto store_at = [&](int column, Pair pair) {
      store_if(column < room, target + (u64)column * (u32)a.out_pixel_bytes, pair);
    };
    const u64 out_row_bytes = (u64)a.out_columns * (u32)a.out_pixel_bytes;
    const auto copy_staged_row = [&] {
      store_box(results + staged * RESULT_BYTES, output, blockIdx.y * 64,
                {at.image, at.column, at.row - 1});
      asm volatile("cp.async.bulk.commit_group;" ::: "memory");
    };
    const auto await_copies = [&] {
      if (copies) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
      __syncthreads();
    };

    Reader reader(a, at);
    Pixels ahead[STRIDE_H];
#pragma unroll
    for (int first = 0; first < FILTER_ROWS; first += ROWS_AT_ONCE) {
      Pixels pixels[ROWS_AT_ONCE < FILTER_ROWS ? ROWS_AT_ONCE : FILTER_ROWS];
#pragma unroll
      for (int i = 0; i < ROWS_AT_ONCE && first + i < FILTER_ROWS; i++) reader.read(a, pixels[i]);
#pragma unroll
      for (int i = 0; i < STRIDE_H * (first + ROWS_AT_ONCE >= FILTER_ROWS); i++)
        reader.read(a, ahead[i]);
#pragma unroll
      for (int i = 0; i < ROWS_AT_ONCE && first + i < FILTER_ROWS; i++)
        pixels[i].store(a, ring + (first + i) * ROW_BYTES);
    }
    publish_to_async_units();
    __syncthreads();

    Pair window[OCTETS];  // the maxima of the window's rows so far
#pragma unroll
    for (int i = 0; i < OCTETS; i++) window[i] = lowest();
    const int rounds = POOL ? 2 * rows + POOL - 2 : rows;
    u32 slot = 0;
#pragma unroll 1
    for (int round = 0; round < rounds; round++, at.row++, slot = wrapped(slot + STRIDE_H)) {
      float sums[PIXELS / 2];
      multiply(sums, weights, ring, slot);
      // Meanwhile the next round's rows enter the ring.
#pragma unroll
      for (int i = 0; i < STRIDE_H; i++)
        ahead[i].store(a, ring + wrapped(slot + FILTER_ROWS + i) * ROW_BYTES);
      publish_to_async_units();
      await_products(sums);
      await_copies();
      // Only the barrier keeps these loads below the fence, which would wait for them.
      if (round + 2 >= rounds) reader.row = a.height;
#pragma unroll
      for (int i = 0; i < STRIDE_H; i++) reader.read(a, ahead[i]);

#if POOL
      Pair maxima[OCTETS];
      if (u32(at.row) >= a.sum_rows || 2 * a.out_columns - a.pool_left + POOL - 2 > a.sum_columns)
        epilogue.pool_across<true>(a, sums, at.row, at.column, maxima);
      else
        epilogue.pool_across<false>(a, sums, at.row, at.column, maxima);
#pragma unroll
      for (int i = 0; i < OCTETS; i++) window[i] = maximum(window[i], maxima[i]);
      if (round > 0 && round % 2 != POOL % 2) {
#pragma unroll
        for (int i = 0; i < OCTETS; i++) {
          store_at(4 * i, window[i]);
          window[i] = POOL == 3 ? maxima[i] : lowest();
        }
        target += out_row_bytes;
      }
#elif STAGED
      if (copies && round > 0) copy_staged_row();
      staged ^= 1;
#pragma unroll
      for (int i = 0; i < 2 * OCTETS; i++) {
        const u32 byte = own_pair() * PAIR_BYTES;
        const u32 place = swizzled(own_pixel() + i % 2, byte / 16, RESULT_PIXEL_BYTES) + byte % 16;
        stage(results + staged * RESULT_BYTES + place + i / 2 * 8 * RESULT_PIXEL_BYTES,
              epilogue.pair(a, sums, i / 2, i % 2));
      }
#else
#pragma unroll
      for (int i = 0; i < 2 * OCTETS; i++)
        store_at(i / 2 * 8 + i % 2, epilogue.pair(a, sums, i / 2, i % 2));
      target += out_row_bytes;
#endif
    }
    if (STAGED) {
      publish_to_async_units();
      __syncthreads();
      if (copies) copy_staged_row();
    }
  }
  if (copies) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}
