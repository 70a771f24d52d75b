// Products whose first operand is the weights, dense or sparse: sums[filter, pixel].
//
// Each step multiplies 64 filters by 64 bytes of channels at some offset in shared memory.
// stream.py lays the steps out in stages. With PAIRED, a thread's two filters are neighbours, and
// not 8 apart: see `in_row_order` there.

typedef Sum Sums[PIXELS / 2];

constexpr u32 WORD_STEPS = INTEGERS ? 1 : 2;  // that share a thread's word of positions
constexpr u32 POSITION_WORDS = (STAGE_STEPS + WORD_STEPS - 1) / WORD_STEPS;
constexpr u32 HEADER_BYTES = 128;
constexpr u32 POSITIONS_BYTES = SPARSE ? 512 : 0, VALUES_BYTES = SPARSE ? 2048 : 4096;
constexpr u32 HEADER_WORDS = ((STAGE_STEPS + 1) / 2 + 4) / 4 * 4;  // those in use, in whole vectors
constexpr u32 VALUES_START = HEADER_BYTES + POSITION_WORDS * POSITIONS_BYTES;
constexpr u32 STAGE_BYTES = VALUES_START + STAGE_STEPS * VALUES_BYTES;
enum : u32 { ENDS_PATCH = 1, ENDS_TILE = 2, ENDS_SUMS = 4 };
enum : u32 { IS_DENSE = 0x8000 };  // in a sparse stream's offset: a dense product over 32 bytes

DEVICE const char* first_stage(const Arguments& a, u64 stream) {
  return a.stages + stream * a.stages_per_block * STAGE_BYTES;
}

// Run by one thread. `loaded` counts the stages so far.
DEVICE void load_stream(const Arguments& a, u64 stream, Ring& weights, u32& loaded) {
  const char* stage = first_stage(a, stream);
  const u8* counts = a.step_counts + stream * (a.stages_per_block + 1);
  for (u32 steps = __ldg(counts); steps; stage += STAGE_BYTES, weights.advance()) {
    const u32 bytes = VALUES_START + steps * VALUES_BYTES;
    steps = __ldg(++counts);
    if (loaded++ == weights.slots) await_previous_kernel();
    if (a.keeps_weights && loaded > weights.slots)
      weights.await_vacant(), arrive_if(true, weights.filled());
    else
      load_stage(weights, stage, bytes);
  }
}

// ---- The products

#if INTEGERS
#define MULTIPLY(PRODUCTS, ...)                                                                   \
  if (type == Type::u8) PRODUCTS(".s32.s8.u8", "", __VA_ARGS__);                                  \
  else PRODUCTS(".s32.s8.s8", "", __VA_ARGS__)
#else
#define MULTIPLY(PRODUCTS, ...) PRODUCTS(".f32." ELEMENT "." ELEMENT, ", 1, 1, 0, 0", __VA_ARGS__)
#endif

// `P` prefixes the names of the operands, for the pixels from `first` on.
#define SPARSE_PRODUCT(types, flags, P, first)                                                    \
  asm volatile("{.reg .pred add; setp.ne.u32 add, " P##OPERAND_3 ", 0;"                           \
               "wgmma.mma_async.sp.sync.aligned." P##SHAPE types " {" P##SUM_REGISTERS "}, "      \
               P##OPERAND_0 ", " P##OPERAND_1 ", " P##OPERAND_2 ", " P##OPERAND_4 ", add" flags   \
               ";}" : P##SUM_OPERANDS((sums + first / 2))                                         \
               : "l"(values_at(0)), "l"(locate(offset, first)), "r"(positions), "r"(add), "n"(HALF))

#define DENSE_PRODUCTS(types, flags, parts)                                                       \
  _Pragma("unroll") for (int part = 0; part < parts; part++)                                      \
    asm volatile("{.reg .pred add; setp.ne.u32 add, " OPERAND_2 ", 0;"                            \
                 "wgmma.mma_async.sync.aligned." DENSE_SHAPE types " {" SUM_REGISTERS "}, "       \
                 OPERAND_0 ", " OPERAND_1 ", add" flags ";}" : SUM_OPERANDS(sums)                 \
                 : "l"(values_at(part)), "l"(locate(offset + 2 * part, 0)), "r"(add | part))

// Starts one step. Addresses are in units of 16 bytes. `HALF` picks whose `positions` count.
template <int HALF, typename Locate>
DEVICE void multiply(Sums& sums, Type type, u32 values, Locate locate, u32 offset, u32 positions,
                     u32 add) {
  const auto values_at = [&](int part) { return weights_at(values + 16 * part, VALUES_BYTES / 8); };
#ifdef DENSE_SHAPE
  if (!SPARSE || offset & IS_DENSE) {
    if (SPARSE) offset -= IS_DENSE;
    begin_products();
    MULTIPLY(DENSE_PRODUCTS, (SPARSE ? 1 : STEP_PARTS));
    return commit_products();
  }
#endif
#if SPARSE
  begin_products();
  MULTIPLY(SPARSE_PRODUCT, , 0);
#ifdef REST_SHAPE
  MULTIPLY(SPARSE_PRODUCT, REST_, FIRST_PIXELS);
#endif
  commit_products();
#endif
}

// What a thread keeps of a stage in registers.
struct Stage {
  u32 header[HEADER_WORDS], positions[POSITION_WORDS] = {};

  DEVICE Stage(const Ring& weights) {
    weights.await_filled();
#pragma unroll
    for (int i = 0; i < HEADER_WORDS; i += 4)
      asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(header[i]), "=r"(header[i + 1]), "=r"(header[i + 2]), "=r"(header[i + 3])
                   : "r"(weights.buffer() + 4 * i) : "memory");
    const u32 own = weights.buffer() + HEADER_BYTES + threadIdx.x % 128 * 4;
#pragma unroll
    for (int word = 0; word < POSITION_WORDS * SPARSE; word++)
      asm volatile("ld.shared.u32 %0, [%1];" : "=r"(positions[word])
                   : "r"(own + word * POSITIONS_BYTES) : "memory");
  }
};

// Starts the steps of the next stage, and returns its flags. The pixels are of `type`, and
// `locate(offset, pixel)` describes them. `meanwhile(flags)` runs once earlier steps have ended.
template <typename Locate, typename Meanwhile>
DEVICE u32 start_stage(Sums& sums, Type type, const Ring& weights, u32 add, Locate locate,
                       Meanwhile meanwhile) {
  const Stage stage(weights);
  const u32 summary = __shfl_sync(~0u, stage.header[0], 0);
  const u32 count = summary & 0xffff, flags = summary >> 16;
  const u32 values = descriptor_address(weights.buffer() + VALUES_START);
  const auto start = [&](int step, u32 add) {
    const u32 own = values + step * VALUES_BYTES / 16, word = stage.positions[step / WORD_STEPS];
    const u32 offset = stage.header[1 + step / 2] >> step % 2 * 16 & 0xffff;
    if (step % WORD_STEPS) multiply<WORD_STEPS - 1>(sums, type, own, locate, offset, word, add);
    else multiply<0>(sums, type, own, locate, offset, word, add);
  };
  start(0, add);
  await_commits<1>();
  meanwhile(flags);  // the first step hides it
#pragma unroll
  for (int step = 1; step < STAGE_STEPS; step++) {
    if (step >= count) break;
    start(step, 1);
  }
  return flags;
}

// ---- Results

// A thread's first filter of two. Sum `i` is of filter `i / 2 % 2`.
DEVICE u32 first_filter(u32 block) {
  const u32 thread = threadIdx.x % 128;
  return block * 64 + (PAIRED ? thread / 4 * 2 : thread / 32 * 16 + thread / 4 % 8);
}

// A warp's 16 filters in a block of shared memory, which is [pixel][64 filters] and swizzled. They
// move 16 pixels at a time, in words that matrix instructions transpose 16 bits at a time:
//   bytes:               a word is both filters of one pixel, then of the next;
//   halves, if PAIRED:   both filters of one pixel, which needs no transposing;
//   halves otherwise:    two pixels of one filter.
template <Type TYPE>
struct Columns {
  static constexpr u32 BYTES = 64 * itemsize(TYPE);  // of a pixel
  static constexpr bool IS_PLAIN = PAIRED && !is_byte(TYPE);
  u32 places[2];

  DEVICE Columns(u32 block) {
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x % 128 / 32;
#pragma unroll
    for (u32 i = 0; i < 2; i++)
      places[i] = block + (is_byte(TYPE) ? swizzled(lane % 16, warp, BYTES)
          : IS_PLAIN ? swizzled(lane % 4 * 2 + i, warp * 2 + lane / 16, BYTES) + lane / 4 % 4 * 4
                     : swizzled(lane / 16 * 8 + lane % 8, warp * 2 + lane / 8 % 2, BYTES));
  }

  // Which of 8 sums the `n`th element of the words belongs to.
  static DEVICE int sum_of(int n) { return PAIRED ? n / 4 * 4 + n % 2 * 2 + n / 2 % 2 : n; }
  static DEVICE int words_at(int pixel) { return is_byte(TYPE) || pixel + 16 > PIXELS ? 2 : 4; }

  DEVICE void read(int pixel, u32 (&words)[4]) const {
    const u32 address = places[0] + pixel * BYTES;
    if (IS_PLAIN)
#pragma unroll
      for (int i = 0; i < 4; i++)
        asm volatile("ld.shared.u32 %0, [%1];" : "=r"(words[i])
                     : "r"(places[i % 2] + (pixel + i / 2 * 8) * BYTES) : "memory");
    else if (words_at(pixel) == 4)
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                   : "r"(address) : "memory");
    else
      asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                   : "=r"(words[0]), "=r"(words[1]) : "r"(address) : "memory");
  }

  DEVICE void write(int pixel, const u32 (&words)[4]) const {
    const u32 address = places[0] + pixel * BYTES;
    if (IS_PLAIN)
#pragma unroll
      for (int i = 0; i < 4; i++)
        asm volatile("st.shared.u32 [%0], %1;"
                     ::"r"(places[i % 2] + (pixel + i / 2 * 8) * BYTES), "r"(words[i]) : "memory");
    else if (words_at(pixel) == 4)
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                   ::"r"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                   : "memory");
    else
      asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
                   ::"r"(address), "r"(words[0]), "r"(words[1]) : "memory");
  }
};

// `result(i, residual)` finishes sum `i`. The two blocks may be one.
template <Type RESIDUAL, Type OUTPUT, typename Result>
DEVICE void write_results(Recipe recipe, const Numbers& numbers, u32 residual_block, u32 block,
                          Result result) {
  const Columns<RESIDUAL> residuals(residual_block);
  const Columns<OUTPUT> results(block);
  u32 read[3][4] = {};  // two rounds ahead, since no load may pass a store
#pragma unroll
  for (int pixel = -32; pixel < PIXELS; pixel += 16) {
    if (RESIDUAL != Type::none && pixel + 32 < PIXELS)
      residuals.read(pixel + 32, read[(pixel / 16 + 2) % 3]);
    if (pixel < 0) continue;
    float x[8] = {};
#pragma unroll
    for (int n = 0; n < 8 && pixel / 2 + n < PIXELS / 2; n++) {
      const u32 word = read[pixel / 16 % 3][n * itemsize(RESIDUAL) / 4];
      const float residual = is_byte(RESIDUAL)
          ? widen_byte(RESIDUAL, word, n % 4, numbers.residual_zero) : widen(word >> n % 2 * 16);
      x[n] = result(pixel / 2 + results.sum_of(n), residual);
    }
    u32 words[4];
#pragma unroll
    for (int i = 0; i < results.words_at(pixel); i++)
      words[i] = is_byte(OUTPUT) ? round_bytes(OUTPUT, x[4 * i], x[4 * i + 1],
                                               round_bytes(OUTPUT, x[4 * i + 2], x[4 * i + 3]))
                                 : round_results(recipe, x[2 * i], x[2 * i + 1]);
    results.write(pixel, words);
  }
}
