// Up to four layers as one kernel: tail(body(head(x)) + shortcut or residual).
//
// Each warpgroup takes 64 pixels of a tile through all of them: sums[pixel, filter]. Rounded sums
// have the layout that a product reads from registers, so no intermediate touches memory. The body
// is computed a block of 64 filters at a time, which is stored and at once added into the tail.
//
// `Program` in program.py defines the capitalised names that are not defined here.

constexpr u32 PANEL_BYTES = 64 * PIXEL_BYTES;  // weights of 64 filters by 64 channels
constexpr u32 STAGE_BYTES = STAGE_PANELS * PANEL_BYTES;
constexpr int BODY_PANELS = HEAD_BLOCKS + HELD_PATCHES;
constexpr u32 MAX_TAPS = 49, ENDS_PATCH = 1u << 31;

// Mirrors `Chain` in arguments.py. `Arguments` describes the first layer's input, and the body.
struct Chain {
  u32 body_blocks, taps;
  u32 tap_offsets[MAX_TAPS];  // in units of 16 bytes, with ENDS_PATCH on a patch's last
};

// ---- Copies, each run by one thread

DEVICE void load_weights(const Arguments& a, const Chain& chain, Ring weights) {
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
    for (u32 i = 0; i < a.chunks * chain.taps * (HEAD_BLOCKS > 0); i++) load(HEAD_BLOCKS);
#pragma unroll 1
    for (u32 block = 0; block < chain.body_blocks; block++) load(BODY_PANELS), load(TAIL_BLOCKS);
  }
}

// Walks through the blocks of results of each tile: the body's, and then the tail's.
struct Cursor {
  u32 tile, block;
  Corner corner;

  DEVICE Cursor(const Arguments& a) : tile(blockIdx.x), block(0), corner(corner_of(a, tile)) {}
  DEVICE void advance(const Arguments& a, const Chain& chain) {
    if (++block == chain.body_blocks + TAIL_BLOCKS)
      block = 0, corner = corner_of(a, tile += gridDim.x);
  }
};

// A result slot is "vacant" once it has been stored, "filled" once it holds the residual, and
// "written" once the warpgroups have replaced that with the result.
DEVICE u32 written(const Ring& results) { return results.filled() + RING_BARRIER_BYTES; }

DEVICE void load_residuals(const Arguments& a, const Chain& chain, const TensorMap& residual,
                           Ring results) {
  Cursor at(a);
  await_previous_kernel();
  for (; at.tile < a.tiles; at.advance(a, chain), results.advance()) {
    results.await_vacant();
    const bool loads = HAS_RESIDUAL && at.block < chain.body_blocks;
    expect_bytes(results.filled(), loads ? a.residual_bytes : 0);
    if (loads) load_box(results.buffer(), residual, at.block * 64, at.corner, results.filled());
  }
}

DEVICE void store_results(const Arguments& a, const Chain& chain, const TensorMap& body,
                          const TensorMap& tail, Ring results) {
  Cursor at(a);
  await_previous_kernel();
  for (; at.tile < a.tiles; at.advance(a, chain), results.advance()) {
    const bool is_tail = at.block >= chain.body_blocks;
    const u32 filter = (at.block - is_tail * chain.body_blocks) * 64;
    Corner corner = at.corner;
    wait(written(results), results.parity);
#pragma unroll 1
    for (u32 store = 0; store < a.stores; store++, corner.row++)
      store_box(results.buffer() + store * a.store_bytes, is_tail ? tail : body, filter, corner);
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
    arrive_if(true, results.drained());
  }
}

// ---- The products, each over 64 channels

typedef float Sums[32];  // of 64 pixels by 64 filters
typedef u32 Rounded[16];

DEVICE u64 panel_part(u32 panel, int part) { return weights_at(panel + 16 * part, 1024); }

#define MULTIPLY_PATCH(shape, registers, operands, pixels_operand, weights_operand, add_operand)   \
  _Pragma("unroll") for (int part = 0; part < 4; part++)                                           \
    asm volatile("{.reg .pred add; setp.ne.u32 add, " add_operand ", 0;"                           \
                 "wgmma.mma_async.sync.aligned." shape ".f32." ELEMENT "." ELEMENT                 \
                 " {" registers "}, " pixels_operand ", " weights_operand ", add, 1, 1, 0, 0;}"    \
                 : operands(sums)                                                                  \
                 : "l"(pixels_at(pixels + 2 * part)), "l"(panel_part(panel, part)), "r"(add | part))

DEVICE void multiply(Sums& sums, u32 pixels, u32 panel, u32 add) {
  MULTIPLY_PATCH(SHAPE, SUM_REGISTERS, SUM_OPERANDS, OPERAND_0, OPERAND_1, OPERAND_2);
}

DEVICE void multiply(float (&sums)[64], u32 pixels, u32 panel, u32 add) {
  MULTIPLY_PATCH(WIDE_SHAPE, WIDE_SUM_REGISTERS, WIDE_SUM_OPERANDS, WIDE_OPERAND_0, WIDE_OPERAND_1,
                 WIDE_OPERAND_2);
}

DEVICE void multiply(Sums& sums, const Rounded& pixels, u32 panel, u32 add) {
#pragma unroll
  for (int part = 0; part < 4; part++)
    asm volatile("{.reg .pred add; setp.ne.u32 add, " OPERAND_5 ", 0;"
                 "wgmma.mma_async.sync.aligned." SHAPE ".f32." ELEMENT "." ELEMENT
                 " {" SUM_REGISTERS "}, {" OPERAND_0 ", " OPERAND_1 ", " OPERAND_2 ", " OPERAND_3
                 "}, " OPERAND_4 ", add, 1, 1, 0;}"
                 : SUM_OPERANDS(sums)
                 : "r"(pixels[4 * part]), "r"(pixels[4 * part + 1]), "r"(pixels[4 * part + 2]),
                   "r"(pixels[4 * part + 3]), "l"(panel_part(panel, part)), "r"(add | part));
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

// A thread's biases for a block of filters, which are packed in its order.
struct Biases {
  float4 quads[4];

  DEVICE Biases(const Arguments& a, u32 block) {
#pragma unroll
    for (int i = 0; i < 4; i++)
      quads[i] = __ldg((const float4*)a.bias + block * 16 + i * 4 + threadIdx.x % 4);
  }
};

template <bool ADDS>
DEVICE void round_block(Rounded& rounded, const float* sums, const Biases& biases,
                        Activation activation, float alpha, float beta) {
#pragma unroll
  for (int i = 0; i < 16; i++) {
    const float4 bias = biases.quads[i / 4];
    float low = sums[2 * i] + (i % 4 < 2 ? bias.x : bias.z);
    float high = sums[2 * i + 1] + (i % 4 < 2 ? bias.y : bias.w);
    if (ADDS) low += widen(rounded[i]), high += widen(rounded[i] >> 16);
    rounded[i] = round_pair(low, high, activation, alpha, beta);
  }
}

// The row that a lane gives to ldmatrix and stmatrix, for 16 channels of a slot.
DEVICE u32 own_row(const Ring& ring, int part) {
  const u32 lane = threadIdx.x % 32, pixel = (threadIdx.x / 32 - 4) * 16 + lane % 16;
  return ring.buffer() + pixel * PIXEL_BYTES + ((2 * part + lane / 16) ^ lane % 8) * 16;
}

DEVICE void read_block(Rounded& rounded, const Ring& ring) {
#pragma unroll
  for (int i = 0; i < 16; i += 4)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(rounded[i]), "=r"(rounded[i + 1]), "=r"(rounded[i + 2]),
                   "=r"(rounded[i + 3])
                 : "r"(own_row(ring, i / 4)) : "memory");
}

DEVICE void write_block(const Rounded& rounded, Ring& results) {
#pragma unroll
  for (int i = 0; i < 16; i += 4)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(own_row(results, i / 4)), "r"(rounded[i]), "r"(rounded[i + 1]),
                 "r"(rounded[i + 2]), "r"(rounded[i + 3]) : "memory");
  publish_to_async_units();
  arrive_if(true, written(results));
  results.advance();
}

// ---- The layers

DEVICE u32 own_pixels(const Ring& patches, u32 warpgroup) {
  return descriptor_address(patches.buffer() + warpgroup * 64 * PIXEL_BYTES);
}

template <int COUNT>
DEVICE void release_patches(Ring& patches) {
#pragma unroll
  for (int i = 0; i < COUNT; i++, patches.advance())
    arrive_if(threadIdx.x % 32 == 0, patches.drained());
}

DEVICE void run_head(const Arguments& a, const Chain& chain, u32 warpgroup, Ring& patches,
                     Stages& stages, Rounded* results) {
  float sums[HEAD_BLOCKS > 1 ? 64 : 32] = {};
#pragma unroll 1
  for (u32 chunk = 0; chunk < a.chunks; chunk++)
#pragma unroll 1
    for (u32 tap = 0; tap < chain.taps; tap++) {
      const u32 offset = chain.tap_offsets[tap];
      const u32 pixels = own_pixels(patches, warpgroup) + offset % ENDS_PATCH;
      patches.await_filled();
      stages.run<1>([&](int, u32 panel) { multiply(sums, pixels, panel, true); });
      if (offset & ENDS_PATCH) stages.held_patch = patches.drained(), patches.advance();
    }
  await_products(sums);
  stages.release();
#pragma unroll
  for (int i = 0; i < HEAD_BLOCKS; i++)
    round_block<false>(results[i], sums + 32 * i, Biases(a, i), HEAD_ACTIVATION);
}

DEVICE void compute(const Arguments& a, const Chain& chain, u32 warpgroup, Ring patches,
                    Stages stages, Ring results) {
  await_previous_kernel();
  for (u32 tile = blockIdx.x; tile < a.tiles; tile += gridDim.x) {
    Rounded operands[HEAD_BLOCKS + LOADED_PATCHES + 1];
    if (HEAD_BLOCKS) run_head(a, chain, warpgroup, patches, stages, operands);

    // Narrow products run faster from registers. Patches that find no room there stay in the ring.
    u32 addresses[HELD_PATCHES + 1];
    Ring unread = patches;
#pragma unroll
    for (int i = 0; i < HELD_PATCHES; i++, unread.advance()) {
      unread.await_filled();
      if (i < LOADED_PATCHES) read_block(operands[HEAD_BLOCKS + i], unread);
      addresses[i] = own_pixels(unread, warpgroup);
    }

    Sums tail[TAIL_BLOCKS + 1] = {};
#pragma unroll 1
    for (u32 block = 0; block < chain.body_blocks; block++) {
      Sums sums;
      const Biases biases(a, HEAD_BLOCKS + block);
      stages.run<BODY_PANELS>([&](int i, u32 panel) {
        if (i < HEAD_BLOCKS + LOADED_PATCHES) multiply(sums, operands[i], panel, i);
        else multiply(sums, addresses[i - HEAD_BLOCKS], panel, i);
      });
      results.await_filled();
      await_products(sums);
      stages.release();
      if (block == 0) release_patches<LOADED_PATCHES>(patches);
      if (block + 1 == chain.body_blocks) release_patches<HELD_PATCHES - LOADED_PATCHES>(patches);

      Rounded body;
      if (HAS_RESIDUAL) read_block(body, results);
      round_block<HAS_RESIDUAL>(body, sums, biases, BODY_ACTIVATION);
      write_block(body, results);
      stages.run<TAIL_BLOCKS>([&](int i, u32 panel) { multiply(tail[i], body, panel, true); });
    }

#pragma unroll
    for (int i = 0; i < TAIL_BLOCKS; i++) {
      const Biases biases(a, HEAD_BLOCKS + chain.body_blocks + i);
      await_products(tail[i]);
      stages.release();
      Rounded rounded;
      round_block<false>(rounded, tail[i], biases, TAIL_ACTIVATION);
      results.await_filled();
      write_block(rounded, results);
    }
  }
}

// The grid is persistent. Warps 0 to 3 copy. `addend` is the residual, or the shortcut's input.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
ENTRY_POINT(const __grid_constant__ TensorMap input, const __grid_constant__ TensorMap body,
            const __grid_constant__ TensorMap addend, const __grid_constant__ TensorMap tail,
            const __grid_constant__ Arguments a, const __grid_constant__ Chain chain) {
  extern __shared__ __align__(1024) char shared[];
  const u32 patch_buffers = __cvta_generic_to_shared(shared);
  const u32 result_buffers = patch_buffers + a.patch_slots * a.patch_slot_bytes;
  const u32 weight_buffers = result_buffers + a.result_slots * a.result_block_bytes;
  const u32 barriers = weight_buffers + a.weight_slots * STAGE_BYTES;
  const Ring patches{patch_buffers, a.patch_slot_bytes, a.patch_slots, barriers};
  const Ring weights{weight_buffers, STAGE_BYTES, a.weight_slots, barriers + RING_BARRIER_BYTES};
  const Ring results{result_buffers, a.result_block_bytes, a.result_slots,
                     barriers + 2 * RING_BARRIER_BYTES};

  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const bool leads_warp = threadIdx.x % 32 == 0;
  if (warp < 4) {
    if (leads_warp) {
      if (warp == 0) prefetch(input), patches.initialise(4 * WARPGROUPS);
      if (warp == 1) weights.initialise(4 * WARPGROUPS);
      if (warp == 2) prefetch(addend), results.initialise(1);
      if (warp == 3) prefetch(body), prefetch(tail);
      if (warp == 3) Ring{0, 0, 0, written(results)}.initialise(1, 128 * WARPGROUPS);
    }
    __syncwarp();
    meet(RINGS_READY, THREADS);
    if (WARPGROUPS > 1) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COPY_REGISTERS));
    if (!leads_warp) return;
    if (warp == 0) load_patches(a, input, addend, patches);
    else if (warp == 1) load_weights(a, chain, weights);
    else if (warp == 2) load_residuals(a, chain, addend, results);
    else store_results(a, chain, body, tail, results);
  } else {
    clear_patch_slack(a, shared);
    meet(RINGS_READY, THREADS);
    if (WARPGROUPS > 1) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
    compute(a, chain, warp / 4 - 1, patches, Stages{weights}, results);
  }
}
