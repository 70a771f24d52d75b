// Convolution on Hopper's sparse tensor cores: sums[filter, pixel] += weights * patch.
//
// The kernel knows no geometry. It follows a stream of steps, each of which multiplies 64 filters
// by 32 channels found at some offset in a patch of the input. packing.py lays the stream out.
//
// There is no #include, so that NVRTC needs no toolkit. program.py defines PIXELS, WARPGROUPS,
// STAGE_STEPS, HAS_RESIDUAL, ACTIVATION, ELEMENT, and the macros that spell out the product.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
#define DEVICE __device__ __forceinline__

constexpr u32 THREADS = 128 * (1 + WARPGROUPS);
constexpr u32 PIXEL_BYTES = 128;  // 64 channels
constexpr u32 STEP_PAIRS = (STAGE_STEPS + 1) / 2;
constexpr u32 HEADER_BYTES = 128, POSITIONS_BYTES = 512, VALUES_BYTES = 2048;
constexpr u32 HEADER_WORDS = (STEP_PAIRS + 4) / 4 * 4;  // those in use, in whole vectors
constexpr u32 VALUES_START = HEADER_BYTES + STEP_PAIRS * POSITIONS_BYTES;
constexpr u32 STAGE_BYTES = VALUES_START + STAGE_STEPS * VALUES_BYTES;
constexpr u32 ENDS_PATCH = 1, ENDS_TILE = 2;
constexpr u32 MAX_SLOTS = 8, MAX_PATCHES = 16;

struct __align__(64) TensorMap { u64 opaque[16]; };

// Mirrors `Arguments` in arguments.py.
struct Arguments {
  const char* stages;     // [filter block][stages_per_block][STAGE_BYTES]
  const u8* step_counts;  // [filter block][stages_per_block + 1], 0 past the last stage
  const float* bias;
  u32 stages_per_block, channels;
  u32 tiles, filter_tiles, column_tiles, row_tiles;
  u32 tile_columns, tile_rows, tile_images, stride_w, stride_h;
  u32 patch_slots, patch_slot_bytes, patch_bytes;
  u32 result_slots, result_block_bytes, residual_bytes, stores, store_bytes;
  u32 weight_slots;
  float alpha, beta;
  u32 patches_across, patches_down;
  int patch_lefts[MAX_PATCHES], patch_tops[MAX_PATCHES];
};

// ---- Barriers and rings

DEVICE void expect_arrivals(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void expect_bytes(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               ::"r"(barrier), "r"(bytes) : "memory");
}

DEVICE void arrive_if(bool condition, u32 barrier) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}"
               ::"r"(barrier), "r"((u32)condition) : "memory");
}

// A deadlock traps after some seconds instead of hanging the GPU.
DEVICE void wait(u32 barrier, u32 parity) {
  asm volatile(
      "{.reg .pred p; .reg .u64 start, waited;"
      "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra DONE;"
      "mov.u64 start, %%clock64;"
      "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra DONE;"
      "mov.u64 waited, %%clock64; sub.u64 waited, waited, start;"
      "setp.lt.u64 p, waited, 0x200000000; @p bra AGAIN;"
      "trap; DONE: }" ::"r"(barrier), "r"(parity) : "memory");
}

// The previous kernel may still be running. Whoever touches activations waits for it, and so does
// whoever could block on them, or the watchdog would count its time.
DEVICE void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

DEVICE void publish_to_async_units() { asm volatile("fence.proxy.async.shared::cta;":::"memory"); }

// One thread's place in a ring of buffers, each with a "filled" and a "drained" barrier.
struct Ring {
  u32 buffers, slot_bytes, slots, barriers;
  u32 index = 0, parity = 0;

  DEVICE u32 buffer() const { return buffers + index * slot_bytes; }
  DEVICE u32 filled() const { return barriers + 16 * index; }
  DEVICE u32 drained() const { return filled() + 8; }
  DEVICE void await_filled() const { wait(filled(), parity); }
  DEVICE void await_drained() const { wait(drained(), parity); }
  DEVICE void await_vacant() const { wait(drained(), parity ^ 1); }
  DEVICE void advance() {
    if (++index == slots) index = 0, parity ^= 1;
  }
  // Straight-line code in one thread: spread over lanes or in a loop, each barrier costs a fence.
  DEVICE void initialise(u32 readers) const {
#pragma unroll
    for (u32 slot = 0; slot < MAX_SLOTS; slot++) {
      expect_arrivals(barriers + 16 * slot, 1);
      expect_arrivals(barriers + 16 * slot + 8, readers);
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    publish_to_async_units();
  }
};
constexpr u32 RING_BARRIER_BYTES = 16 * MAX_SLOTS;

DEVICE void announce_ring() {
  __syncwarp();
  asm volatile("bar.arrive 1, %0;" ::"n"(THREADS) : "memory");
}

DEVICE void await_rings() { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); }

// ---- Tiles

// Neighbouring blocks share pixels. Filters rotate with each wave, since some take more steps.
DEVICE u32 first_filter_block(const Arguments& a, u32 tile) {
  const u32 wave = (tile - tile % a.filter_tiles) / gridDim.x;
  return (tile + wave) % a.filter_tiles * WARPGROUPS;
}

struct Corner { int image, column, row; };

DEVICE Corner corner_of(const Arguments& a, u32 tile) {
  const u32 place = tile / a.filter_tiles, band = place / a.column_tiles;
  return {int(band / a.row_tiles * a.tile_images), int(place % a.column_tiles * a.tile_columns),
          int(band % a.row_tiles * a.tile_rows)};
}

// ---- Copies, each run by one thread. Boxes are zero-filled and clipped at a tensor's edges.

DEVICE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

DEVICE void load_box(u32 buffer, const TensorMap& map, u32 channel, Corner at, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(buffer), "l"(&map), "r"(channel), "r"(at.image),
      "r"(at.column), "r"(at.row), "r"(barrier) : "memory");
}

DEVICE void store_box(u32 buffer, const TensorMap& map, u32 channel, Corner at) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];"
               ::"r"(buffer), "l"(&map), "r"(channel), "r"(at.image), "r"(at.column), "r"(at.row)
               : "memory");
}

DEVICE void load_patches(const Arguments& a, const TensorMap& input, Ring patches) {
  await_previous_kernel();
  asm volatile("griddepcontrol.launch_dependents;");
  for (u32 tile = blockIdx.x; tile < a.tiles; tile += gridDim.x) {
    const Corner corner = corner_of(a, tile);
    const int left = corner.column * a.stride_w, top = corner.row * a.stride_h;
    for (u32 channel = 0; channel < a.channels; channel += 64)
      for (u32 down = 0; down < a.patches_down; down++)
#pragma unroll 1
        for (u32 across = 0; across < a.patches_across; across++, patches.advance()) {
          const Corner at{corner.image, left + a.patch_lefts[across], top + a.patch_tops[down]};
          patches.await_vacant();
          expect_bytes(patches.filled(), a.patch_bytes);
          load_box(patches.buffer(), input, channel, at, patches.filled());
        }
  }
}

DEVICE void load_weights(const Arguments& a, u32 warpgroup, Ring weights) {
  u32 loaded = 0;
  for (u32 tile = blockIdx.x; tile < a.tiles; tile += gridDim.x) {
    const u64 block = first_filter_block(a, tile) + warpgroup;
    const char* stage = a.stages + block * a.stages_per_block * STAGE_BYTES;
    const u8* counts = a.step_counts + block * (a.stages_per_block + 1);
    for (u32 steps = __ldg(counts); steps; stage += STAGE_BYTES, weights.advance()) {
      const u32 bytes = VALUES_START + steps * VALUES_BYTES;
      steps = __ldg(++counts);
      if (loaded++ == weights.slots) await_previous_kernel();
      weights.await_vacant();
      expect_bytes(weights.filled(), bytes);
      asm volatile(
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
          ::"r"(weights.buffer()), "l"(stage), "r"(bytes), "r"(weights.filled()) : "memory");
    }
  }
}

// A result slot is "filled" once it is free and holds the residual, and "drained" once the
// warpgroups have replaced that with the result.
DEVICE void store_results(const Arguments& a, const TensorMap& output, const TensorMap& residual,
                          Ring results) {
  const auto prepare_slot = [&](u32 tile) {
    if (tile >= a.tiles) return;
    if (!HAS_RESIDUAL) return arrive_if(true, results.filled());
    expect_bytes(results.filled(), WARPGROUPS * a.residual_bytes);
    for (u32 group = 0; group < WARPGROUPS; group++)
      load_box(results.buffer() + group * a.result_block_bytes, residual,
               (first_filter_block(a, tile) + group) * 64, corner_of(a, tile), results.filled());
  };
  await_previous_kernel();
  for (; results.index < results.slots; results.index++)
    prepare_slot(blockIdx.x + results.index * gridDim.x);
  results.index = 0;

  for (u32 tile = blockIdx.x; tile < a.tiles; tile += gridDim.x, results.advance()) {
    const u32 block = first_filter_block(a, tile);
    Corner at = corner_of(a, tile);
    results.await_drained();
#pragma unroll 1
    for (u32 store = 0; store < a.stores; store++, at.row++)
      for (u32 group = 0; group < WARPGROUPS; group++)
        store_box(results.buffer() + group * a.result_block_bytes + store * a.store_bytes, output,
                  (block + group) * 64, at);
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
    prepare_slot(tile + results.slots * gridDim.x);
  }
}

// ---- The epilogue. Comparisons select, where fmaxf would drop a NaN.

enum class Activation {
  identity, relu, hardtanh, leaky_relu, silu, hardswish, hardsigmoid, sigmoid, tanh, gelu, gelu_tanh
};

DEVICE float clamp(float x, float low, float high) { return x < low ? low : x > high ? high : x; }
DEVICE float logistic(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }

DEVICE float activate(float x, float alpha, float beta) {
  switch (ACTIVATION) {
    case Activation::hardtanh: return clamp(x, alpha, beta);
    case Activation::leaky_relu: return x < 0.0f ? x * alpha : x;
    case Activation::silu: return x * logistic(x);
    case Activation::hardswish: return x * clamp(x + 3.0f, 0.0f, 6.0f) * (1.0f / 6.0f);
    case Activation::hardsigmoid: return clamp(x + 3.0f, 0.0f, 6.0f) * (1.0f / 6.0f);
    case Activation::sigmoid: return logistic(x);
    case Activation::tanh: return tanhf(x);
    case Activation::gelu: return 0.5f * x * (1.0f + erff(x * 0.70710678f));
    case Activation::gelu_tanh: return x * logistic(1.59576912f * (x + 0.044715f * x * x * x));
    default: return x;  // ReLU is part of the rounding, which keeps NaN
  }
}

DEVICE u32 round_pair(float low, float high) {
  u32 pair;
  if (ACTIVATION == Activation::relu)
    asm("cvt.rn.relu." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else
    asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE float widen(u16 element) {
  float x;
  asm("cvt.f32." ELEMENT " %0, %1;" : "=f"(x) : "h"(element));
  return x;
}

// Transposes a warp's 16 filters into `block`, which is [pixel][64 filters] and swizzled.
DEVICE void write_results(const Arguments& a, const float (&sums)[PIXELS / 2],
                          const float (&bias)[2], u32 block) {
  const u32 lane = threadIdx.x % 32, filter_octet = threadIdx.x % 128 / 32 * 2 + lane / 8 % 2;
  const u32 own_pixel = lane / 16 * 8 + lane % 8;
  const u32 first = block + own_pixel * PIXEL_BYTES + (filter_octet ^ lane % 8) * 16;
#pragma unroll
  for (int pixel = 0; pixel < PIXELS; pixel += 16) {
    const u32 address = first + pixel * PIXEL_BYTES;
    const int matrices = pixel + 16 <= PIXELS ? 4 : 2;
    u32 pairs[4];
    if (HAS_RESIDUAL && matrices == 4)
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                   : "r"(address) : "memory");
    else if (HAS_RESIDUAL)
      asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                   : "=r"(pairs[0]), "=r"(pairs[1]) : "r"(address) : "memory");
#pragma unroll
    for (int i = 0; i < matrices; i++) {
      float low = sums[pixel / 2 + 2 * i] + bias[i % 2];
      float high = sums[pixel / 2 + 2 * i + 1] + bias[i % 2];
      if (HAS_RESIDUAL) low += widen(pairs[i]), high += widen(pairs[i] >> 16);
      pairs[i] = round_pair(activate(low, a.alpha, a.beta), activate(high, a.alpha, a.beta));
    }
    if (matrices == 4)
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                   ::"r"(address), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                   : "memory");
    else
      asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
                   ::"r"(address), "r"(pairs[0]), "r"(pairs[1]) : "memory");
  }
}

// ---- The products

// Starts one step. Addresses are in units of 16 bytes. `HALF` picks whose `positions` count.
template <int HALF>
DEVICE void multiply(float (&sums)[PIXELS / 2], u32 values, u32 pixels, u32 positions, u32 add) {
  // Values are unswizzled 8x8 matrices. Pixels have the 128-byte swizzle, which follows the
  // address: a step may start at any pixel, with the descriptor's base offset left at 0.
  u64 values_descriptor = 16ull << 32 | (8 << 16) + values;
  u64 pixels_descriptor = 1ull << 62 | 64ull << 32 | (1 << 16) + pixels;
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  asm volatile("{.reg .pred add; setp.ne.u32 add, " OPERAND_3 ", 0;"
               "wgmma.mma_async.sp.sync.aligned." SHAPE ".f32." ELEMENT "." ELEMENT
               " {" SUM_REGISTERS "}, " OPERAND_0 ", " OPERAND_1 ", " OPERAND_2 ", " OPERAND_4
               ", add, 1, 1, 0, 0;}"
               : SUM_OPERANDS(sums)
               : "l"(values_descriptor), "l"(pixels_descriptor), "r"(positions), "r"(add),
                 "n"(HALF));
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

DEVICE u32 descriptor_address(u32 address) { return (address & 0x3ffff) / 16; }

DEVICE void compute(const Arguments& a, u32 warpgroup, Ring patches, Ring weights, Ring results) {
  const u32 thread = threadIdx.x % 128;
  const bool leads_warp = thread % 32 == 0;
  float sums[PIXELS / 2];
  await_previous_kernel();
  for (u32 tile = blockIdx.x; tile < a.tiles; tile += gridDim.x, results.advance()) {
    const u32 block = first_filter_block(a, tile) + warpgroup;
    const u32 filter = block * 64 + thread / 32 * 16 + thread / 4 % 8;
    const float bias[2] = {__ldg(a.bias + filter), __ldg(a.bias + filter + 8)};

    // The barriers of the buffers that the stage in flight is the last to read, or 0.
    u32 held_weights = 0, held_patch = 0;
    const auto release = [&] {
      // One lane answers for what its warp has read. The assembler knows the warp to be converged
      // and drops this barrier, so racecheck reports the other lanes' reads of the stage.
      __syncwarp();
      arrive_if(leads_warp && held_weights, held_weights);
      arrive_if(leads_warp && held_patch, held_patch);
    };
    const auto run_stage = [&] {
      u32 header[HEADER_WORDS], positions[STEP_PAIRS];
      patches.await_filled();
      weights.await_filled();
      const u32 stage = weights.buffer();
#pragma unroll
      for (int i = 0; i < HEADER_WORDS; i += 4)
        asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(header[i]), "=r"(header[i + 1]),
                       "=r"(header[i + 2]), "=r"(header[i + 3])
                     : "r"(stage + 4 * i) : "memory");
#pragma unroll
      for (int pair = 0; pair < STEP_PAIRS; pair++)
        asm volatile("ld.shared.u32 %0, [%1];" : "=r"(positions[pair])
                     : "r"(stage + HEADER_BYTES + pair * POSITIONS_BYTES + thread * 4) : "memory");
      const u32 summary = __shfl_sync(~0u, header[0], 0);
      const u32 count = summary & 0xffff, flags = summary >> 16;
      const u32 values = descriptor_address(stage + VALUES_START);
      const u32 patch = descriptor_address(patches.buffer());
      multiply<0>(sums, values, patch + (header[1] & 0xffff), positions[0], held_weights != 0);

      // The first step hides the bookkeeping.
      asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
      release();
      held_weights = weights.drained();
      held_patch = flags & ENDS_PATCH ? patches.drained() : 0;
      weights.advance();
      if (flags & ENDS_PATCH) patches.advance();
#pragma unroll
      for (int step = 1; step < STAGE_STEPS; step++) {
        if (step >= count) break;
        const u32 own_values = values + step * VALUES_BYTES / 16, offsets = header[1 + step / 2];
        if (step % 2 == 0)
          multiply<0>(sums, own_values, patch + (offsets & 0xffff), positions[step / 2], true);
        else
          multiply<1>(sums, own_values, patch + (offsets >> 16), positions[step / 2], true);
      }
      return !(flags & ENDS_TILE);
    };
    // Written twice so that a stage's positions are not loaded over those still in flight.
    while (run_stage() && run_stage()) {}
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
    for (int i = 0; i < PIXELS / 2; i++) asm volatile("" : "+f"(sums[i])::"memory");
    release();

    results.await_filled();
    write_results(a, sums, bias, results.buffer() + warpgroup * a.result_block_bytes);
    publish_to_async_units();
    arrive_if(true, results.drained());
  }
}

// The grid is persistent. Warps 0 to 3 copy; each later warpgroup computes 64 filters.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
two_four(const __grid_constant__ TensorMap input, const __grid_constant__ TensorMap output,
         const __grid_constant__ TensorMap residual, const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) char shared[];
  const u32 patch_buffers = __cvta_generic_to_shared(shared);
  const u32 result_buffers = patch_buffers + a.patch_slots * a.patch_slot_bytes;
  const u32 weight_buffers = result_buffers + a.result_slots * WARPGROUPS * a.result_block_bytes;
  const u32 barriers = weight_buffers + WARPGROUPS * a.weight_slots * STAGE_BYTES;
  const Ring patches{patch_buffers, a.patch_slot_bytes, a.patch_slots, barriers};
  const Ring results{result_buffers, WARPGROUPS * a.result_block_bytes, a.result_slots,
                     barriers + RING_BARRIER_BYTES};
  const auto weights = [&](u32 warpgroup) {
    return Ring{weight_buffers + warpgroup * a.weight_slots * STAGE_BYTES, STAGE_BYTES,
                a.weight_slots, barriers + (2 + warpgroup) * RING_BARRIER_BYTES};
  };

  // Each copying warp sets up its own ring and starts at once; only the others wait for them.
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const bool leads_warp = threadIdx.x % 32 == 0;
  if (warp == 0) {
    if (leads_warp) prefetch(input), patches.initialise(4 * WARPGROUPS);
    announce_ring();
    if (leads_warp) load_patches(a, input, patches);
  } else if (warp == 1) {
    if (leads_warp) prefetch(output), results.initialise(128 * WARPGROUPS);
    announce_ring();
    if (leads_warp) store_results(a, output, residual, results);
  } else if (warp < 4) {
    const bool loads = leads_warp && warp - 2 < WARPGROUPS;
    if (loads) weights(warp - 2).initialise(4);
    announce_ring();
    if (loads) load_weights(a, warp - 2, weights(warp - 2));
  } else {
    // The right-hand padding of a patch's last row lies just past its box.
    for (u32 slot = warp - 4; slot < a.patch_slots; slot += 4 * WARPGROUPS)
      for (u32 at = a.patch_bytes + threadIdx.x % 32 * 16; at < a.patch_slot_bytes; at += 32 * 16)
        *(uint4*)(shared + slot * a.patch_slot_bytes + at) = make_uint4(0, 0, 0, 0);
    publish_to_async_units();
    await_rings();
    compute(a, warp / 4 - 1, patches, weights(warp / 4 - 1), results);
  }
}
