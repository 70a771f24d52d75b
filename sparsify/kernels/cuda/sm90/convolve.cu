// Convolution on Hopper's tensor cores, dense or sparse: sums[filter, pixel] += weights * patch.
//
// The kernel knows no geometry. It follows a stream of steps, each of which multiplies 64 filters
// by 32 channels found at some offset in a patch of the input. stream.py lays the stream out.
//
// `Program` in program.py defines the capitalised names that are not defined here.

constexpr u32 STEP_PAIRS = (STAGE_STEPS + 1) / 2;
constexpr u32 HEADER_BYTES = 128;
constexpr u32 POSITIONS_BYTES = SPARSE ? 512 : 0, VALUES_BYTES = SPARSE ? 2048 : 4096;
constexpr u32 HEADER_WORDS = (STEP_PAIRS + 4) / 4 * 4;  // those in use, in whole vectors
constexpr u32 VALUES_START = HEADER_BYTES + STEP_PAIRS * POSITIONS_BYTES;
constexpr u32 STAGE_BYTES = VALUES_START + STAGE_STEPS * VALUES_BYTES;
constexpr u32 ENDS_PATCH = 1, ENDS_TILE = 2;
constexpr u32 TURNS = 2, RESULTS_WRITTEN = 4;  // named barriers

// Neighbouring blocks share pixels. Filters rotate with each wave, since some take more steps.
DEVICE u32 first_filter_block(const Arguments& a, u32 tile) {
  const u32 wave = (tile - tile % a.filter_tiles) / gridDim.x;
  return (tile + wave) % a.filter_tiles * WARPGROUPS;
}

// ---- Copies, each run by one thread

DEVICE void load_weights(const Arguments& a, u32 warpgroup, Ring weights) {
  u32 loaded = 0;
  for (u32 tile = blockIdx.x; tile < a.tiles; tile += gridDim.x) {
    const u64 block = (first_filter_block(a, tile) + warpgroup) * SHARES + own_share();
    const char* stage = a.stages + block * a.stages_per_block * STAGE_BYTES;
    const u8* counts = a.step_counts + block * (a.stages_per_block + 1);
    for (u32 steps = __ldg(counts); steps; stage += STAGE_BYTES, weights.advance()) {
      const u32 bytes = VALUES_START + steps * VALUES_BYTES;
      steps = __ldg(++counts);
      if (loaded++ == weights.slots) await_previous_kernel();
      load_stage(weights, stage, bytes);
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

// ---- Epilogues

// With ADDS_LAST, a factor for each filter's residual follows the biases.
DEVICE const float* factors_of(const Arguments& a) {
  return a.bias + a.filter_tiles * WARPGROUPS * 64;
}

// Finishes two sums that have their bias.
DEVICE u32 finish_pair(const Arguments& a, float low, float high, u32 residuals, float2 factors) {
  if (ADDS_LAST)
    return round_pair(activate(low, ACTIVATION, a.alpha, a.beta) + widen(residuals) * factors.x,
                      activate(high, ACTIVATION, a.alpha, a.beta) +
                          widen(residuals >> 16) * factors.y);
  if (HAS_RESIDUAL) low += widen(residuals), high += widen(residuals >> 16);
  return round_pair(low, high, ACTIVATION, a.alpha, a.beta);
}

// Transposes a warp's 16 filters into `block`, which is [pixel][64 filters] and swizzled.
DEVICE void write_results(const Arguments& a, const float (&sums)[PIXELS / 2],
                          const float (&bias)[2], const float (&factor)[2], u32 block) {
  const u32 lane = threadIdx.x % 32, filter_octet = threadIdx.x % 128 / 32 * 2 + lane / 8 % 2;
  const u32 own_pixel = lane / 16 * 8 + lane % 8;
  const u32 first = block + own_pixel * PIXEL_BYTES + (filter_octet ^ lane % 8) * 16;
#pragma unroll
  for (int pixel = 0; pixel < PIXELS; pixel += 16) {
    const u32 address = first + pixel * PIXEL_BYTES;
    const int matrices = pixel + 16 <= PIXELS ? 4 : 2;
    u32 pairs[4] = {};
    if (HAS_RESIDUAL && matrices == 4)
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                   : "r"(address) : "memory");
    else if (HAS_RESIDUAL)
      asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                   : "=r"(pairs[0]), "=r"(pairs[1]) : "r"(address) : "memory");
#pragma unroll
    for (int i = 0; i < matrices; i++) {
      const float low = sums[pixel / 2 + 2 * i] + bias[i % 2];
      const float high = sums[pixel / 2 + 2 * i + 1] + bias[i % 2];
      pairs[i] = finish_pair(a, low, high, pairs[i], {factor[i % 2], factor[i % 2]});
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

// Stores the maximum of each 2x2 pixels of `block`. The tile's corner is even.
DEVICE void pool_results(const Arguments& a, u32 block, u32 first_filter, Corner corner) {
  const u32 octet = threadIdx.x % 8, filter = first_filter + 8 * octet;
  const u32 columns = a.tile_columns / 2, height = a.out_height / 2, width = a.out_width / 2;
  const u32 windows = a.tile_rows / 2 * columns * a.tile_images;
#pragma unroll 1
  for (u32 window = threadIdx.x % 128 / 8; window < windows; window += 16) {
    const u32 image = window % a.tile_images, place = window / a.tile_images;
    const u32 column = place % columns, row = place / columns;
    uint4 best;
#pragma unroll
    for (u32 tap = 0; tap < 4; tap++) {
      const u32 pixel =
          ((2 * row + tap / 2) * a.pitch + 2 * column + tap % 2) * a.tile_images + image;
      uint4 v;
      asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                   : "r"(block + pixel * PIXEL_BYTES + (octet ^ pixel % 8) * 16) : "memory");
      best = tap == 0 ? v : make_uint4(maximum(best.x, v.x), maximum(best.y, v.y),
                                       maximum(best.z, v.z), maximum(best.w, v.w));
    }
    const u32 n = corner.image + image, y = corner.row / 2 + row, x = corner.column / 2 + column;
    if (n < a.batch && y < height && x < width && filter < a.filters)
      *(uint4*)(a.direct + (((u64)n * height + y) * width + x) * a.direct_stride + filter) = best;
  }
}

// The epilogue of a small launch, where latency is all. Each block of a cluster sums a share of the
// channels, and then finishes a share of the pixels straight from its registers. The filters are
// packed so that a thread's two are neighbours.
struct SplitEpilogue {
  static constexpr u32 OCTETS = PIXELS / 8, OWN = (OCTETS + SHARES - 1) / SHARES;
  static constexpr u32 OCTET_BYTES = 128 * sizeof(float4);
  u16* targets[2 * OWN];  // null where a pixel is dropped
  const u16* sources[2 * OWN];
  u32 residuals[2 * OWN] = {};
  float2 bias, factors = {};

  static DEVICE u32 incoming_bytes() {
    return (OCTETS + SHARES - 1 - own_share()) / SHARES * SHARES * OCTET_BYTES;
  }

  DEVICE void locate(const Arguments& a) {
    const Corner corner = corner_of(a, blockIdx.x);
    const u32 filter = first_filter_block(a, blockIdx.x) * 64 + threadIdx.x % 128 / 4 * 2;
    bias = __ldg((const float2*)(a.bias + filter));
    if (ADDS_LAST) factors = __ldg((const float2*)(factors_of(a) + filter));
#pragma unroll
    for (u32 i = 0; i < 2 * OWN; i++) {
      const u32 pixel = (i / 2 * SHARES + own_share()) * 8 + threadIdx.x % 4 * 2 + i % 2;
      const u32 place = pixel / a.tile_images, column = place % a.pitch, row = place / a.pitch;
      const u32 n = corner.image + pixel % a.tile_images;
      const u32 y = corner.row + row, x = corner.column + column;
      const bool exists = column < a.tile_columns && row < a.tile_rows && filter < a.filters &&
                          n < a.batch && y < a.out_height && x < a.out_width;
      const u64 index = ((u64)n * a.out_height + y) * a.out_width + x;
      targets[i] = exists ? a.direct + index * a.direct_stride + filter : nullptr;
      sources[i] = a.residual + (exists ? index * a.residual_stride + filter : 0);
      asm volatile("" : "+l"(targets[i]));  // now, while the previous kernel runs
    }
  }

  DEVICE void fetch_residuals() {
#pragma unroll
    for (u32 i = 0; i < 2 * OWN * HAS_RESIDUAL; i++)
      asm volatile("ld.global.u32 %0, [%1];" : "=r"(residuals[i]) : "l"(sources[i]) : "memory");
  }

  // Leaves the totals of this block's octets of pixels at the start of `sums`.
  static DEVICE void exchange(float (&sums)[PIXELS / 2], Ring inbox) {
    const u32 own_place = inbox.buffer() + threadIdx.x % 128 * sizeof(float4);
#pragma unroll
    for (u32 octet = 0; octet < OCTETS; octet++)
      asm volatile(
          "{.reg .u32 place, barrier; mapa.shared::cluster.u32 place, %0, %2;"
          "mapa.shared::cluster.u32 barrier, %1, %2;"
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
          " [place], {%3, %4, %5, %6}, [barrier];}"
          ::"r"(own_place + (octet / SHARES * SHARES + own_share()) * OCTET_BYTES),
          "r"(inbox.filled()), "r"(octet % SHARES), "f"(sums[4 * octet]), "f"(sums[4 * octet + 1]),
          "f"(sums[4 * octet + 2]), "f"(sums[4 * octet + 3]) : "memory");
    inbox.await_filled();
#pragma unroll
    for (u32 part = 0; part < OWN * SHARES; part++) {
      float v[4];
      asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(v[0]), "=f"(v[1]), "=f"(v[2]), "=f"(v[3])
                   : "r"(own_place + part * OCTET_BYTES) : "memory");
#pragma unroll
      for (u32 i = 0; i < 4; i++) {
        float& total = sums[part / SHARES * 4 + i];
        total = part % SHARES ? total + v[i] : v[i];
      }
    }
  }

  DEVICE void finish(const Arguments& a, float (&sums)[PIXELS / 2], Ring inbox) const {
    if (SPLITS > 1) exchange(sums, inbox);
#pragma unroll
    for (u32 i = 0; i < 2 * OWN; i++) {
      float low = sums[i / 2 * 4 + i % 2] + bias.x, high = sums[i / 2 * 4 + i % 2 + 2] + bias.y;
      store_if(targets[i], targets[i], finish_pair(a, low, high, residuals[i], factors));
    }
  }
};

// ---- The products

// Starts one step. Addresses are in units of 16 bytes. `HALF` picks whose `positions` count.
template <int HALF>
DEVICE void multiply(float (&sums)[PIXELS / 2], u32 values, u32 pixels, u32 positions, u32 add) {
  const auto values_at = [](u32 at) { return weights_at(at, VALUES_BYTES / 8); };
  begin_products();
#if SPARSE
  asm volatile("{.reg .pred add; setp.ne.u32 add, " OPERAND_3 ", 0;"
               "wgmma.mma_async.sp.sync.aligned." SHAPE ".f32." ELEMENT "." ELEMENT
               " {" SUM_REGISTERS "}, " OPERAND_0 ", " OPERAND_1 ", " OPERAND_2 ", " OPERAND_4
               ", add, 1, 1, 0, 0;}"
               : SUM_OPERANDS(sums)
               : "l"(values_at(values)), "l"(pixels_at(pixels)), "r"(positions), "r"(add),
                 "n"(HALF));
#else
#pragma unroll
  for (int part = 0; part < 2; part++)
    asm volatile("{.reg .pred add; setp.ne.u32 add, " OPERAND_2 ", 0;"
                 "wgmma.mma_async.sync.aligned." SHAPE ".f32." ELEMENT "." ELEMENT
                 " {" SUM_REGISTERS "}, " OPERAND_0 ", " OPERAND_1 ", add, 1, 1, 0, 0;}"
                 : SUM_OPERANDS(sums)
                 : "l"(values_at(values + 16 * part)), "l"(pixels_at(pixels + 2 * part)),
                   "r"(add | part));
#endif
  commit_products();
}

// Teams take tiles in turns from the same rings, so that one multiplies while the other finishes.
DEVICE void compute(const Arguments& a, u32 team, u32 warpgroup, Ring patches, Ring weights,
                    Ring results) {
  const u32 thread = threadIdx.x % 128;
  const bool leads_warp = thread % 32 == 0;
  float sums[PIXELS / 2];
  SplitEpilogue split;
  if (SPLITS) split.locate(a), await_cluster();
  await_previous_kernel();
  if (SPLITS) split.fetch_residuals();
  for (u32 tile = blockIdx.x + team * gridDim.x; tile < a.tiles; tile += TEAMS * gridDim.x) {
    if (TEAMS > 1 && tile != blockIdx.x) {
      patches.skip(a.tile_patches), weights.skip(a.stages_per_block), results.advance();
      meet(TURNS + team, 256);
    }
    const u32 block = first_filter_block(a, tile) + warpgroup;
    const u32 filter = block * 64 + thread / 32 * 16 + thread / 4 % 8;
    const float bias[2] = {__ldg(a.bias + filter), __ldg(a.bias + filter + 8)};
    float factor[2] = {};
    if (ADDS_LAST) factor[0] = __ldg(factors_of(a) + filter);
    if (ADDS_LAST) factor[1] = __ldg(factors_of(a) + filter + 8);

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
      u32 header[HEADER_WORDS], positions[STEP_PAIRS] = {};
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
      for (int pair = 0; pair < STEP_PAIRS * SPARSE; pair++)
        asm volatile("ld.shared.u32 %0, [%1];" : "=r"(positions[pair])
                     : "r"(stage + HEADER_BYTES + pair * POSITIONS_BYTES + thread * 4) : "memory");
      const u32 summary = __shfl_sync(~0u, header[0], 0);
      const u32 count = summary & 0xffff, flags = summary >> 16;
      const u32 values = descriptor_address(stage + VALUES_START);
      const u32 patch = descriptor_address(patches.buffer());
      multiply<0>(sums, values, patch + (header[1] & 0xffff), positions[0], held_weights != 0);

      // The first step hides the bookkeeping.
      await_commits<1>();
      release();
      held_weights = weights.drained();
      held_patch = flags & ENDS_PATCH ? patches.drained() : 0;
      weights.advance();
      if (flags & ENDS_PATCH) patches.advance();
      if (TEAMS > 1 && flags & ENDS_TILE && tile + gridDim.x < a.tiles) {
        results.await_filled();  // a barrier tells only neighbouring phases apart
        signal(TURNS + 1 - team, 256);
      }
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
    await_products(sums);
    if (SPLITS) return split.finish(a, sums, results);
    release();

    const u32 buffer = results.buffer() + warpgroup * a.result_block_bytes;
    results.await_filled();
    write_results(a, sums, bias, factor, buffer);
    publish_to_async_units();
    if (POOLS) {
      meet(RESULTS_WRITTEN + team + warpgroup, 128);
      pool_results(a, buffer, block * 64, corner_of(a, tile));
    }
    arrive_if(true, results.drained());
    results.advance();
  }
}

// Unless it is split, the grid is persistent. Warps 0 to 3 copy; each later warpgroup computes 64
// filters. `addend` is the residual, or the shortcut's input.
extern "C" __global__ void __launch_bounds__(THREADS, SPLITS ? 2 : 1)
#if SPLITS > 1
__cluster_dims__(1, SPLITS, 1)
#endif
ENTRY_POINT(const __grid_constant__ TensorMap input, const __grid_constant__ TensorMap output,
            const __grid_constant__ TensorMap addend, const __grid_constant__ Arguments a) {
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
    if (leads_warp && a.shortcut_chunks) prefetch(addend);
    if (leads_warp) load_patches(a, input, addend, patches);
  } else if (warp == 1) {
    if (leads_warp) prefetch(output), results.initialise(128 * WARPGROUPS);
    if (leads_warp && SPLITS > 1) expect_bytes(results.filled(), SplitEpilogue::incoming_bytes());
    announce_ring();
    if (leads_warp && !SPLITS) store_results(a, output, addend, results);
  } else if (warp < 4) {
    const bool loads = leads_warp && warp - 2 < WARPGROUPS;
    if (loads) weights(warp - 2).initialise(4);
    announce_ring();
    if (loads) load_weights(a, warp - 2, weights(warp - 2));
  } else {
    clear_patch_slack(a, shared);
    meet(RINGS_READY, THREADS);
    signal_cluster();
    const u32 team = TEAMS > 1 ? warp / 4 - 1 : 0, warpgroup = TEAMS > 1 ? 0 : warp / 4 - 1;
    return compute(a, team, warpgroup, patches, weights(warpgroup), results);
  }
  await_cluster();
}
