// The dense products of chain.cu, in 16 or 8 bits.
//
// Each warpgroup takes 64 pixels of a tile through all the layers: sums[pixel, filter]. Rounded
// sums have the layout that a product reads from registers, so no intermediate touches memory. For
// bytes that takes an order of the filters, which packing.py gives them. With LAGS, the tail
// follows a block behind the body.

constexpr u32 PANEL_BYTES = 64 * BLOCK_BYTES;  // weights of 64 filters by 64 channels
constexpr int PARTS = BLOCK_BYTES / 32;  // products to a panel
constexpr int TAP_PANELS = HEAD_BLOCKS * CHUNK_BLOCKS;
constexpr int BODY_PANELS = HEAD_BLOCKS + HELD_PATCHES * CHUNK_BLOCKS;
constexpr int OWN_PANELS = BODY_PANELS - SHORTCUT_PATCHES * CHUNK_BLOCKS;
constexpr bool SUMS_TWICE = INTEGERS && SHORTCUT_PATCHES;  // the shortcut has scales of its own
constexpr u32 ENDS_TAPS = 1u << 31;

// Bytes have too many constants to fetch into registers ahead, so they follow the barriers.
DEVICE u32 shared_vectors(const Ring& weights) { return weights.barriers + RING_BARRIER_BYTES; }

DEVICE void load_weights(const Arguments& a, const Chain& chain, u32, Ring weights) {
  if (INTEGERS) {  // they arrive with the first stage
    const u32 bytes = (HEAD_BLOCKS + chain.body_blocks + TAIL_BLOCKS) * VECTOR_ROWS * 256;
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;"
                 ::"r"(weights.filled()), "r"(bytes) : "memory");
    load_bytes(shared_vectors(weights), a.bias, bytes, weights.filled());
  }
  u32 loaded = 0;
  for (u32 tile = blockIdx.x; tile < a.tiles; tile += gridDim.x) {
    const char* next = a.stages;
    const auto load = [&](int panels) {
#pragma unroll 1
      for (; panels > 0; panels -= STAGE_PANELS, weights.advance()) {
        const u32 bytes = min(panels, STAGE_PANELS) * PANEL_BYTES;
        if (loaded++ == weights.slots) await_previous_kernel();
        load_stage(weights, next, bytes);
        next += bytes;
      }
    };
#pragma unroll 1
    for (u32 i = 0; i < a.chunks * chain.taps * (HEAD_BLOCKS > 0); i++) load(TAP_PANELS);
#pragma unroll 1
    for (u32 block = 0; block < chain.body_blocks + LAGS; block++) {
      if (block < chain.body_blocks) load(BODY_PANELS);
      if (block || !LAGS) load(TAIL_BLOCKS);
    }
  }
}

// ---- The products, each over 64 channels

#if INTEGERS
#define OF_TYPE(PRODUCT, ...)                                                                      \
  if (type == Type::u8) PRODUCT(".s32.u8.s8", "", "", __VA_ARGS__);                                \
  else PRODUCT(".s32.s8.s8", "", "", __VA_ARGS__)
#else
#define OF_TYPE(PRODUCT, ...) PRODUCT(".f32." ELEMENT "." ELEMENT, ", 1, 1, 0", ", 0", __VA_ARGS__)
#endif
typedef Sum Sums[32];  // of 64 pixels by 64 filters
typedef u32 Rounded[4 * PARTS];

DEVICE u64 panel_part(u32 at, int part) { return weights_at(at + 16 * part, PANEL_BYTES / 8); }

#define FROM_PATCH(types, flags, last_flag, shape, registers, operands, first, second, third)      \
  asm volatile("{.reg .pred add; setp.ne.u32 add, " third ", 0; wgmma.mma_async.sync.aligned."     \
               shape types " {" registers "}, " first ", " second ", add" flags last_flag ";}"     \
               : operands(sums)                                                                    \
               : "l"(pixels_at(pixels + 2 * part, CHUNK_BYTES)), "l"(panel_part(panel, part)),     \
                 "r"(add | part))

#define FROM_REGISTERS(types, flags, last_flag, words)                                             \
  asm volatile("{.reg .pred add; setp.ne.u32 add, " OPERAND_5 ", 0; wgmma.mma_async.sync.aligned." \
               SHAPE types " {" SUM_REGISTERS "}, {" OPERAND_0 ", " OPERAND_1 ", " OPERAND_2 ", "  \
               OPERAND_3 "}, " OPERAND_4 ", add" flags ";}"                                        \
               : SUM_OPERANDS(sums)                                                                \
               : "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]),                       \
                 "l"(panel_part(panel, part)), "r"(add | part))

// `type` is the pixels'.
DEVICE void multiply(Sums& sums, Type type, u32 pixels, u32 panel, u32 add) {
#pragma unroll
  for (int part = 0; part < PARTS; part++)
    OF_TYPE(FROM_PATCH, SHAPE, SUM_REGISTERS, SUM_OPERANDS, OPERAND_0, OPERAND_1, OPERAND_2);
}

DEVICE void multiply(Sum (&sums)[64], Type type, u32 pixels, u32 panel, u32 add) {
#pragma unroll
  for (int part = 0; part < PARTS; part++)
    OF_TYPE(FROM_PATCH, WIDE_SHAPE, WIDE_SUM_REGISTERS, WIDE_SUM_OPERANDS, WIDE_OPERAND_0,
            WIDE_OPERAND_1, WIDE_OPERAND_2);
}

DEVICE void multiply(Sums& sums, Type type, const Rounded& pixels, u32 panel, u32 add) {
#pragma unroll
  for (int part = 0; part < PARTS; part++) OF_TYPE(FROM_REGISTERS, (pixels + 4 * part));
}

// Hands out the stages of weights, and releases each once the products that read it have ended.
struct Stages {
  Ring ring;
  u32 held_weights = 0, held_patch = 0;  // barriers, or 0

  DEVICE void release() {
    __syncwarp();
    arrive_if(threadIdx.x % 32 == 0 && held_weights, held_weights);
    arrive_if(threadIdx.x % 32 == 0 && held_patch, held_patch);
    held_weights = held_patch = 0;
  }

  // Calls `multiply(index, address)` for each of the next `PANELS` panels.
  template <int PANELS, typename Multiply>
  DEVICE void run(Multiply multiply) {
#pragma unroll
    for (int first = 0; first < PANELS; first += STAGE_PANELS, ring.advance()) {
      ring.await_filled();
      begin_products();
#pragma unroll
      for (int i = 0; i < STAGE_PANELS && first + i < PANELS; i++)
        multiply(first + i, descriptor_address(ring.buffer()) + i * PANEL_BYTES / 16);
      commit_products();
      await_commits<1>();
      release();
      held_weights = ring.drained();
    }
  }
};

// ---- Epilogues

// The constants of a block of filters. A thread has four neighbouring columns of every 16.
struct Vectors {
  float4 biases[4];
  u32 address;

  DEVICE Vectors(const Arguments& a, const Stages& stages, u32 block) {
    address = shared_vectors(stages.ring) + block * VECTOR_ROWS * 256 + threadIdx.x % 4 * 16;
#pragma unroll
    for (int i = 0; i < 4 * !INTEGERS; i++)
      biases[i] = __ldg((const float4*)a.bias + block * 16 + i * 4 + threadIdx.x % 4);
  }

  // As `Filter::at`. The assembler drops the loads that go unused.
  DEVICE void read(Filter (&filters)[4], int quad, int layer) const {
    float rows[4][4] = {{biases[quad].x, biases[quad].y, biases[quad].z, biases[quad].w}};
#pragma unroll
    for (int row = 0; row < 4 * INTEGERS; row++) {
      float* own = rows[row];
      const int number = row < 2 ? row : row + 2 * layer;
      if (number < VECTOR_ROWS)
        asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                     : "=f"(own[0]), "=f"(own[1]), "=f"(own[2]), "=f"(own[3])
                     : "r"(address + number * 256 + (row != 1) * quad * 64));
    }
#pragma unroll
    for (int i = 0; i < 4; i++)  // all filters have the same factor
      filters[i] = {rows[0][i], rows[1][0], rows[2][i], __float_as_int(rows[3][i])};
  }
};

// `rounded` holds any residual. `side` has the shortcut's sums, if they are apart.
DEVICE void round_block(Rounded& rounded, Recipe recipe, const Numbers& n, const Vectors& vectors,
                        const Sum* sums, const Sum* side = nullptr) {
  float factor;
#pragma unroll
  for (int quad = 0; quad < 4; quad++) {
    Filter own[4], shortcut[4];
    vectors.read(own, quad, 0);
    if (side) vectors.read(shortcut, quad, 1);
    if (quad == 0) factor = own[0].factor;
#pragma unroll
    for (int pixel = 0; pixel < 2; pixel++) {
      u32& low = rounded[(INTEGERS ? 2 : 4) * quad + pixel];
      u32& high = rounded[INTEGERS ? 2 * quad + pixel : 4 * quad + pixel + 2];
      float x[4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int at = 8 * quad + i / 2 * 4 + 2 * pixel + i % 2;
        const float residual = recipe.residual == Type::none ? 0.0f
                               : INTEGERS ? widen_byte(recipe.residual, low, i, n.residual_zero)
                                          : widen((i < 2 ? low : high) >> i % 2 * 16);
        x[i] = scaled(recipe, own[i], sums[at], own[i].bias);
        if (side) x[i] = scaled(recipe, shortcut[i], side[at], x[i]);
        x[i] = finished(recipe, n, x[i], residual, factor);
      }
      high = round_results(recipe, x[2], x[3]);
      low = INTEGERS ? round_bytes(recipe.output, x[0], x[1], high)
                     : round_results(recipe, x[0], x[1]);
    }
  }
}

// The row that a lane gives to ldmatrix and stmatrix, for one product's channels in a slot.
DEVICE u32 own_row(const Ring& ring, int part, u32 pixel_bytes) {
  const u32 lane = threadIdx.x % 32, first = (threadIdx.x / 32 - 4) * 16 * pixel_bytes;
  return ring.buffer() + first + swizzled(lane % 16, 2 * part + lane / 16, pixel_bytes);
}

DEVICE void read_block(Rounded& rounded, const Ring& ring, u32 pixel_bytes, int block = 0) {
#pragma unroll
  for (int i = 0; i < 4 * PARTS; i += 4)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(rounded[i]), "=r"(rounded[i + 1]), "=r"(rounded[i + 2]),
                   "=r"(rounded[i + 3])
                 : "r"(own_row(ring, block * PARTS + i / 4, pixel_bytes)) : "memory");
}

DEVICE void write_block(const Rounded& rounded, Ring& results) {
#pragma unroll
  for (int i = 0; i < 4 * PARTS; i += 4)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(own_row(results, i / 4, BLOCK_BYTES)), "r"(rounded[i]), "r"(rounded[i + 1]),
                 "r"(rounded[i + 2]), "r"(rounded[i + 3]) : "memory");
  publish_to_async_units();
  arrive_if(true, written(results));
  results.advance();
}

// ---- The layers

DEVICE u32 own_pixels(const Ring& patches, u32 warpgroup, int block) {
  return descriptor_address(patches.buffer() + warpgroup * 64 * CHUNK_BYTES + block * BLOCK_BYTES);
}

template <int COUNT>
DEVICE void release_patches(Ring& patches) {
#pragma unroll
  for (int i = 0; i < COUNT; i++, patches.advance())
    arrive_if(threadIdx.x % 32 == 0, patches.drained());
}

DEVICE void run_head(const Arguments& a, const Chain& chain, u32 warpgroup, Ring& patches,
                     Stages& stages, Rounded* results) {
  constexpr int BLOCKS = HEAD_BLOCKS ? HEAD_BLOCKS : 1, WIDTH = 2 - BLOCKS % 2;  // of a product
  Sum sums[BLOCKS / WIDTH][32 * WIDTH] = {};
#pragma unroll 1
  for (u32 chunk = 0; chunk < a.chunks; chunk++)
#pragma unroll 1
    for (u32 tap = 0; tap < chain.taps; tap++) {
      const u32 offset = chain.tap_offsets[tap];
      patches.await_filled();
      stages.run<TAP_PANELS>([&](int i, u32 panel) {
        const u32 pixels = own_pixels(patches, warpgroup, i / BLOCKS) + offset % ENDS_TAPS;
        if (i % WIDTH == 0) multiply(sums[i % BLOCKS / WIDTH], HEAD_INPUT, pixels, panel, true);
      });
      if (offset & ENDS_TAPS) stages.held_patch = patches.drained(), patches.advance();
    }
#pragma unroll
  for (int i = 0; i < BLOCKS / WIDTH; i++) await_products(sums[i]);
  stages.release();
#pragma unroll
  for (int i = 0; i < HEAD_BLOCKS; i++)
    round_block(results[i], HEAD_RECIPE, chain.numbers[0], Vectors(a, stages, i),
                sums[i / WIDTH] + i % WIDTH * 32);
}

DEVICE void compute(const Arguments& a, const Chain& chain, u32 warpgroup, Ring patches,
                    Ring weights, Ring results) {
  constexpr int OPERANDS = HEAD_BLOCKS + LOADED_PATCHES * CHUNK_BLOCKS;
  if (WARPGROUPS > 1) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
  Stages stages{weights};
  await_previous_kernel();
  for (u32 tile = blockIdx.x; tile < a.tiles; tile += gridDim.x) {
    Rounded operands[OPERANDS + 1];
    if (HEAD_BLOCKS) run_head(a, chain, warpgroup, patches, stages, operands);

    // Narrow products run faster from registers. Patches that find no room there stay in the ring.
    u32 addresses[BODY_PANELS];
    Ring unread = patches;
#pragma unroll
    for (int i = HEAD_BLOCKS; i < BODY_PANELS; i++) {
      const int block = (i - HEAD_BLOCKS) % CHUNK_BLOCKS;
      if (block == 0) unread.await_filled();
      if (i < OPERANDS) read_block(operands[i], unread, CHUNK_BYTES, block);
      addresses[i] = own_pixels(unread, warpgroup, block);
      if (block + 1 == CHUNK_BLOCKS) unread.advance();
    }

    Sums tail[TAIL_BLOCKS + 1] = {};
    Rounded body, lagging;
    const auto add_to_tail = [&](const Rounded& block) {
      stages.run<TAIL_BLOCKS>(
          [&](int i, u32 panel) { multiply(tail[i], BODY_RECIPE.output, block, panel, true); });
    };
    const auto run_block = [&](u32 block, bool lags) {
      Sums sums, side;
      const Vectors vectors(a, stages, HEAD_BLOCKS + block);
      stages.run<BODY_PANELS>([&](int i, u32 panel) {
        const bool is_apart = SUMS_TWICE && i >= OWN_PANELS;
        const Type type = i < OWN_PANELS ? BODY_INPUT : SHORTCUT_INPUT;
        const u32 add = is_apart ? i - OWN_PANELS : i;
        if (i < OPERANDS) multiply(is_apart ? side : sums, type, operands[i], panel, add);
        else multiply(is_apart ? side : sums, type, addresses[i], panel, add);
      });
      if (lags) {  // the previous block's products run during this one's epilogue
        // The assembler would drop a plain copy, and overwrite what those products still read.
#pragma unroll
        for (int i = 0; i < 4 * PARTS; i++)
          asm volatile("xor.b32 %0, %1, %2;" : "=r"(lagging[i]) : "r"(body[i]), "r"(chain.zero));
        add_to_tail(lagging);
      }
      results.await_filled();
      if (!lags) await_commits<0>(), stages.release();
      take_sums(sums);
      if (SUMS_TWICE) take_sums(side);
      if (block == 0) release_patches<LOADED_PATCHES>(patches);
      if (block + 1 == chain.body_blocks) release_patches<HELD_PATCHES - LOADED_PATCHES>(patches);

      if (HAS_RESIDUAL) read_block(body, results, BLOCK_BYTES);
      round_block(body, BODY_RECIPE, chain.numbers[1], vectors, sums, SUMS_TWICE ? side : nullptr);
      write_block(body, results);
      if (!LAGS) add_to_tail(body);
    };
    if (LAGS) run_block(0, false);
#pragma unroll 1
    for (u32 block = LAGS; block < chain.body_blocks; block++) run_block(block, LAGS);
    if (LAGS) add_to_tail(body);

#pragma unroll
    for (int i = 0; i < TAIL_BLOCKS; i++) {
      const Vectors vectors(a, stages, HEAD_BLOCKS + chain.body_blocks + i);
      await_products(tail[i]);
      stages.release();
      Rounded rounded;
      round_block(rounded, TAIL_RECIPE, chain.numbers[2], vectors, tail[i]);
      results.await_filled();
      write_block(rounded, results);
    }
  }
}
