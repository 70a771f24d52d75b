// The sparse products of chain.cu.
//
// Only a product's first operand can be sparse, so here the sums are [filter, pixel], and each layer
// reads the one before from shared memory: the head's results take slots of the ring of patches, and
// the tail reads the body's where they wait to be stored. The warpgroups share out the filters, and
// each follows its own stream of steps. BODY_GROUPS take the body's blocks in turns, while the
// others hold the sums of the two ends: the head, and then the tail.
//
// A barrier tells only neighbouring phases apart, so a warpgroup that uses a ring at all awaits and
// releases every slot of it.

constexpr int END_GROUPS = WARPGROUPS - BODY_GROUPS;
constexpr int BODY_PATCHES = HEAD_BLOCKS + HELD_PATCHES;
constexpr u32 HEAD_WRITTEN = 2;  // a named barrier

constexpr u32 STEP_PAIRS = (STAGE_STEPS + 1) / 2;
constexpr u32 HEADER_BYTES = 128, POSITIONS_BYTES = 512, VALUES_BYTES = 2048;
constexpr u32 VALUES_START = HEADER_BYTES + STEP_PAIRS * POSITIONS_BYTES;
constexpr u32 ENDS_PATCH = 1;

typedef float Sums[PIXELS / 2];

DEVICE void load_weights(const Arguments& a, const Chain&, u32 ring, Ring weights) {
  u32 loaded = 0;
  for (u32 tile = blockIdx.x; tile < a.tiles; tile += gridDim.x) {
    const char* stage = a.stages + (u64)ring * a.stages_per_block * WEIGHT_SLOT_BYTES;
    const u8* counts = a.step_counts + ring * (a.stages_per_block + 1);
    for (u32 steps = __ldg(counts); steps; stage += WEIGHT_SLOT_BYTES, weights.advance()) {
      const u32 bytes = VALUES_START + steps * VALUES_BYTES;
      steps = __ldg(++counts);
      if (loaded++ == weights.slots) await_previous_kernel();
      load_stage(weights, stage, bytes);
    }
  }
}

template <int HALF>
DEVICE void multiply(Sums& sums, u32 values, u32 pixels, u32 positions, u32 add) {
  begin_products();
#pragma unroll
  for (int first = 0; first < PIXELS; first += PIXELS / PARTS)
    asm volatile("{.reg .pred add; setp.ne.u32 add, " OPERAND_3 ", 0;"
                 "wgmma.mma_async.sp.sync.aligned." SHAPE ".f32." ELEMENT "." ELEMENT
                 " {" SUM_REGISTERS "}, " OPERAND_0 ", " OPERAND_1 ", " OPERAND_2 ", " OPERAND_4
                 ", add, 1, 1, 0, 0;}"
                 : SUM_OPERANDS((sums + first / 2))
                 : "l"(weights_at(values, VALUES_BYTES / 8)),
                   "l"(pixels_at(pixels + first * PIXEL_BYTES / 16)), "r"(positions), "r"(add),
                   "n"(HALF));
  commit_products();
}

struct Steps {
  Ring weights;
  u32 held = 0;

  DEVICE void release() {
    __syncwarp();
    arrive_if(threadIdx.x % 32 == 0 && held, held);
    held = 0;
  }

  DEVICE bool run_stage(Sums& sums, u32 buffer, u32 add) {
    u32 header[4], positions[STEP_PAIRS];
    weights.await_filled();
    const u32 stage = weights.buffer();
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(header[0]), "=r"(header[1]), "=r"(header[2]), "=r"(header[3])
                 : "r"(stage) : "memory");
#pragma unroll
    for (int pair = 0; pair < STEP_PAIRS; pair++)
      asm volatile("ld.shared.u32 %0, [%1];" : "=r"(positions[pair])
                   : "r"(stage + HEADER_BYTES + pair * POSITIONS_BYTES + threadIdx.x % 128 * 4) : "memory");
    const u32 summary = __shfl_sync(~0u, header[0], 0);
    const u32 count = summary & 0xffff, flags = summary >> 16;
    const u32 values = descriptor_address(stage + VALUES_START), patch = descriptor_address(buffer);
    multiply<0>(sums, values, patch + (header[1] & 0xffff), positions[0], add);
    await_commits<1>();
    release();
    held = weights.drained();
    weights.advance();
#pragma unroll
    for (int step = 1; step < STAGE_STEPS; step++) {
      if (step >= count) break;
      const u32 own_values = values + step * VALUES_BYTES / 16, offsets = header[1 + step / 2];
      if (step % 2 == 0)
        multiply<0>(sums, own_values, patch + (offsets & 0xffff), positions[step / 2], true);
      else
        multiply<1>(sums, own_values, patch + (offsets >> 16), positions[step / 2], true);
    }
    return !(flags & ENDS_PATCH);
  }

  // Starts all the steps that read the patch in `buffer`.
  DEVICE void run(Sums& sums, u32 buffer, u32 add) {
    while (run_stage(sums, buffer, add) && run_stage(sums, buffer, true)) add = true;
  }
};

struct Biases {
  float pair[2];

  DEVICE Biases(const Arguments& a, u32 block) {
    const float* first = a.bias + block * 64 + threadIdx.x % 128 / 32 * 16 + threadIdx.x / 4 % 8;
    pair[0] = __ldg(first), pair[1] = __ldg(first + 8);
  }
};

template <bool ADDS>
DEVICE void write_block(const Sums& sums, const Biases& biases, u32 block, Recipe recipe,
                        const Numbers& n) {
  const u32 lane = threadIdx.x % 32, filter_octet = threadIdx.x % 128 / 32 * 2 + lane / 8 % 2;
  const u32 own_pixel = lane / 16 * 8 + lane % 8;
  const u32 first = block + own_pixel * PIXEL_BYTES + (filter_octet ^ lane % 8) * 16;
  // Loads run ahead of the stores, which the compiler may not move them past.
  constexpr int AHEAD = 2;
  u32 words[AHEAD + 1][4] = {};
#pragma unroll
  for (int group = -AHEAD; group * 16 < PIXELS; group++) {
    if (const int next = 16 * (group + AHEAD); ADDS && next < PIXELS) {
      u32* pairs = words[(group + AHEAD) % (AHEAD + 1)];
      if (next + 16 <= PIXELS)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                     : "r"(first + next * PIXEL_BYTES) : "memory");
      else
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                     : "=r"(pairs[0]), "=r"(pairs[1]) : "r"(first + next * PIXEL_BYTES) : "memory");
    }
    if (group < 0) continue;
    const int pixel = 16 * group, matrices = pixel + 16 <= PIXELS ? 4 : 2;
    const u32 address = first + pixel * PIXEL_BYTES;
    u32* pairs = words[group % (AHEAD + 1)];
#pragma unroll
    for (int i = 0; i < matrices; i++) {
      float low = sums[pixel / 2 + 2 * i] + biases.pair[i % 2];
      float high = sums[pixel / 2 + 2 * i + 1] + biases.pair[i % 2];
      pairs[i] = round_results(recipe, finished(recipe, n, low, widen(pairs[i]), 1),
                               finished(recipe, n, high, widen(pairs[i] >> 16), 1));
    }
    if (matrices == 4)
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                   ::"r"(address), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                   : "memory");
    else
      asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
                   ::"r"(address), "r"(pairs[0]), "r"(pairs[1]) : "memory");
  }
  publish_to_async_units();
}

DEVICE void release(Ring& ring) {
  __syncwarp();
  arrive_if(threadIdx.x % 32 == 0, ring.drained());
  ring.advance();
}

DEVICE void pass_over(Ring& ring, u32 slots) {
#pragma unroll 1
  for (; slots; slots--) ring.await_filled(), release(ring);
}

DEVICE void run_body(const Arguments& a, const Chain& chain, u32 group, Ring patches, Steps steps,
                     Ring results) {
  for (u32 tile = blockIdx.x; tile < a.tiles; tile += gridDim.x) {
    if (HEAD_BLOCKS) pass_over(patches, a.tile_patches - a.shortcut_chunks);
    if (HEAD_BLOCKS) meet(HEAD_WRITTEN, 128 * WARPGROUPS);
    pass_over(results, group);
#pragma unroll 1
    for (u32 block = group; block < chain.body_blocks; block += BODY_GROUPS) {
      const Biases biases(a, HEAD_BLOCKS + block);
      Sums sums;
      Ring unread = patches;
#pragma unroll
      for (int i = 0; i < BODY_PATCHES; i++, unread.advance()) {
        if (block == group) unread.await_filled();
        steps.run(sums, unread.buffer(), i);
      }
      results.await_filled();
      await_products(sums);
      steps.release();
      const u32 later = chain.body_blocks - 1 - block;
      if (later < BODY_GROUPS)
        for (int i = 0; i < BODY_PATCHES; i++) release(patches);
      write_block<HAS_RESIDUAL>(sums, biases, results.buffer(), BODY_RECIPE, chain.numbers[1]);
      arrive_if(true, written(results));
      release(results);
      pass_over(results, min(later, BODY_GROUPS - 1));
    }
    pass_over(results, TAIL_BLOCKS);
  }
}

// Multiplies `slots` slots of a ring into this warpgroup's share of a layer's blocks, and calls
// `finish(block, sums, biases)` for each of them.
template <int BLOCKS, bool READS_RESULTS, typename Finish>
DEVICE void run_end(const Arguments& a, u32 first_bias, u32 group, Ring& ring, u32 slots,
                    Steps& steps, Finish finish) {
  constexpr int OWN = BLOCKS ? (BLOCKS + END_GROUPS - 1) / END_GROUPS : 1;
  Sums sums[OWN] = {};
  Biases biases(a, first_bias + min(group, BLOCKS - 1));
  u32 slot = 0;
#pragma unroll 1
  do {
    ring.await_filled();
    if (READS_RESULTS) wait(written(ring), ring.parity);
#pragma unroll
    for (int i = 0; i < OWN; i++) steps.run(sums[i], ring.buffer(), true), await_products(sums[i]);
    steps.release();
    release(ring);
  } while (++slot < slots);
#pragma unroll
  for (int i = 0; i < OWN; i++) {
    const u32 block = i * END_GROUPS + group;
    const Biases own = biases;
    if (i + 1 < OWN) biases = Biases(a, first_bias + min(block + END_GROUPS, BLOCKS - 1));
    if (block < BLOCKS) finish(block, sums[i], own);
  }
}

DEVICE void run_ends(const Arguments& a, const Chain& chain, u32 group, Ring patches, Steps steps,
                     Ring results) {
  for (u32 tile = blockIdx.x; tile < a.tiles; tile += gridDim.x) {
    if constexpr (HEAD_BLOCKS > 0) {
      const auto finish = [&](u32 block, const Sums& sums, const Biases& biases) {
        Ring blank = patches;
        for (u32 i = 0; i < block; i++) blank.advance();
        blank.await_filled();
        write_block<false>(sums, biases, blank.buffer(), HEAD_RECIPE, chain.numbers[0]);
      };
      const u32 slots = a.tile_patches - a.shortcut_chunks;
      run_end<HEAD_BLOCKS, false>(a, 0, group, patches, slots, steps, finish);
      meet(HEAD_WRITTEN, 128 * WARPGROUPS);
      pass_over(patches, BODY_PATCHES);
    }
    if constexpr (TAIL_BLOCKS > 0) {
      u32 passed = 0;
      const auto finish = [&](u32 block, const Sums& sums, const Biases& biases) {
        pass_over(results, block - passed);
        results.await_filled();
        write_block<false>(sums, biases, results.buffer(), TAIL_RECIPE, chain.numbers[2]);
        arrive_if(true, written(results));
        release(results);
        passed = block + 1;
      };
      run_end<TAIL_BLOCKS, true>(a, HEAD_BLOCKS + chain.body_blocks, group, results,
                                 chain.body_blocks, steps, finish);
      pass_over(results, TAIL_BLOCKS - passed);
    }
  }
}

template <int COUNT>
DEVICE void take_registers() {
  if constexpr (COUNT > 65536 / THREADS / 8 * 8)
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
  else
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

DEVICE void compute(const Arguments& a, const Chain& chain, u32 warpgroup, Ring patches,
                    Ring weights, Ring results) {
  const Steps steps{nth(weights, warpgroup)};
  if (warpgroup < BODY_GROUPS) {
    take_registers<BODY_REGISTERS>();
    await_previous_kernel();
    run_body(a, chain, warpgroup, patches, steps, results);
  } else {
    take_registers<END_REGISTERS>();
    await_previous_kernel();
    run_ends(a, chain, warpgroup - BODY_GROUPS, patches, steps, results);
  }
}
