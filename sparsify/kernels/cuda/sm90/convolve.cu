// Convolution on Hopper's tensor cores, dense or sparse: sums[filter, pixel] += weights * patch.
//
// The kernel knows no geometry. It follows a stream of steps through patches of the input.
//
// `Program` in program.py defines the capitalised names that are not defined here.

constexpr Type OUTPUT = RECIPE.output, RESIDUAL = RECIPE.residual;
constexpr bool HAS_RESIDUAL = RESIDUAL != Type::none;
constexpr u32 TURNS = 2, RESULTS_WRITTEN = 4;  // named barriers
constexpr bool MOVES_REGISTERS = SUMS_TWICE && THREADS > 256;  // from the warps that copy

// Neighbouring blocks share pixels. Filters rotate about once a wave, since some take more steps.
DEVICE u32 first_filter_block(const Arguments& a, u32 tile) {
  const u32 wave = a.keeps_weights ? 0 : (tile - tile % a.by_filter_tiles) / 128;
  return (tile + wave) % a.by_filter_tiles * WARPGROUPS;
}

// Of a tile that has one warpgroup.
DEVICE u32 stages_of(const Arguments& a, u32 tile) {
  if (!SPARSE) return a.stages_per_block;
  const char* header = first_stage(a, first_filter_block(a, tile));
  return __shfl_sync(~0u, __ldg((const u32*)(header + HEADER_BYTES) - 1), 0);
}

// ---- Copies, each run by one thread

DEVICE void load_weights(const Arguments& a, u32 warpgroup, Ring weights) {
  u32 loaded = 0;
  for (u32 tile = blockIdx.x; tile < a.tiles; tile += gridDim.x) {
    const u64 block = (first_filter_block(a, tile) + warpgroup) * SHARES + own_share();
    load_stream(a, block, weights, loaded);
  }
}

// A result slot is "filled" once it is free and holds the residual, and "drained" once the
// warpgroups have replaced that with the result.
DEVICE void store_results(const Arguments& a, const TensorMap& output, const TensorMap& residual,
                          Ring results) {
  const auto await_stores = [] {
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
  };
  const auto prepare_slot = [&](u32 tile) {
    if (tile >= a.tiles) return;
    if (!HAS_RESIDUAL) return arrive_if(true, results.filled());
    expect_bytes(results.filled(), WARPGROUPS * a.residual_bytes);
    for (u32 group = 0; group < WARPGROUPS; group++)
      load_box(results.buffer() + group * a.result_block_bytes + a.residual_start, residual,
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
      for (u32 group = 0; group < WARPGROUPS; group++) {
        store_box(results.buffer() + group * a.result_block_bytes + store * a.store_bytes, output,
                  (block + group) * 64, at);
        if (a.paces_stores && tile + gridDim.x < a.tiles) await_stores();
      }
    await_stores();
    prepare_slot(tile + results.slots * gridDim.x);
  }
}

// ---- Epilogues

// A thread's two filters, with what their sums need.
struct Filters {
  Filter own[2], shortcut[2];
  float earlier[SUMS_TWICE ? PIXELS / 2 : 1];  // the layer's, while the shortcut is summed

  DEVICE void load(const Arguments& a, u32 block) {
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const float* column = a.bias + first_filter(block) + i * (PAIRED ? 1 : 8);
      own[i] = Filter::at(column, a.filter_tiles * WARPGROUPS * 64);
      shortcut[i] = Filter::at(column, a.filter_tiles * WARPGROUPS * 64, 1);
    }
  }

  DEVICE float biased(const Sums& sums, int i) const {
    return scaled(RECIPE, own[i / 2 % 2], sums[i], own[i / 2 % 2].bias);
  }

  DEVICE void set_aside(const Sums& sums) {
#pragma unroll
    for (int i = 0; i < PIXELS / 2 * SUMS_TWICE; i++) earlier[i] = biased(sums, i);
  }

  DEVICE float result(const Arguments& a, const Sums& sums, int i, float residual) const {
    const float x = SUMS_TWICE
        ? scaled(RECIPE, shortcut[i / 2 % 2], sums[i], earlier[i * SUMS_TWICE]) : biased(sums, i);
    return finished(RECIPE, a.numbers, x, residual, own[i / 2 % 2].factor);
  }
};

// Stores the maximum of each 2x2 pixels of `block`. The tile's corner is even.
DEVICE void pool_results(const Arguments& a, u32 block, u32 first, Corner corner) {
  constexpr u32 UNITS = 4 * itemsize(OUTPUT);  // of 16 bytes, in a pixel
  const u32 unit = threadIdx.x % UNITS, filter = first + 64 / UNITS * unit;
  const u32 columns = a.tile_windows, height = a.out_height / 2, width = a.out_width / 2;
  const u32 windows = a.tile_rows / 2 * columns * a.tile_images;
#pragma unroll 1
  for (u32 window = threadIdx.x % 128 / UNITS; window < windows; window += 128 / UNITS) {
    const u32 place = window / a.by_tile_images, image = window % a.by_tile_images;
    const u32 row = place / a.by_tile_windows, column = place % a.by_tile_windows;
    u32 best[4];
#pragma unroll
    for (u32 tap = 0; tap < 4; tap++) {
      const u32 pixel =
          ((2 * row + tap / 2) * a.pitch + 2 * column + tap % 2) * a.tile_images + image;
      u32 v[4];
      asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])
                   : "r"(block + swizzled(pixel, unit, 16 * UNITS)) : "memory");
#pragma unroll
      for (u32 i = 0; i < 4; i++) best[i] = tap == 0 ? v[i] : maximum(OUTPUT, best[i], v[i]);
    }
    const u32 n = corner.image + image, y = corner.row / 2 + row, x = corner.column / 2 + column;
    const u64 index = (((u64)n * height + y) * width + x) * a.direct_stride + filter;
    if (n < a.batch && y < height && x < width && filter < a.filters)
      *(uint4*)(a.direct + index * itemsize(OUTPUT)) = {best[0], best[1], best[2], best[3]};
  }
}

DEVICE u32 bits_of(Sum sum) { return INTEGERS ? (int)sum : __float_as_int(sum); }
DEVICE Sum sum_from(u32 bits) { return INTEGERS ? Sum((int)bits) : Sum(__uint_as_float(bits)); }

// The epilogue of a small launch, where latency is all. Each block of a cluster sums a share of the
// channels, and then finishes a share of the pixels straight from its registers.
struct SplitEpilogue {
  static constexpr u32 OCTETS = PIXELS / 8, OWN = (OCTETS + SHARES - 1) / SHARES;
  static constexpr u32 OCTET_BYTES = 128 * sizeof(float4);
  char* targets[2 * OWN];  // null where a pixel is dropped
  const char* sources[2 * OWN];
  u32 residuals[2 * OWN] = {};

  static DEVICE u32 incoming_bytes() {
    return (OCTETS + SHARES - 1 - own_share()) / SHARES * SHARES * OCTET_BYTES;
  }

  DEVICE void locate(const Arguments& a) {
    const Corner corner = corner_of(a, blockIdx.x);
    const u32 filter = first_filter(first_filter_block(a, blockIdx.x));
#pragma unroll
    for (u32 i = 0; i < 2 * OWN; i++) {
      const u32 pixel = (i / 2 * SHARES + own_share()) * 8 + threadIdx.x % 4 * 2 + i % 2;
      const u32 place = pixel / a.by_tile_images, n = corner.image + pixel % a.by_tile_images;
      const u32 column = place % a.by_pitch, row = place / a.by_pitch;
      const u32 y = corner.row + row, x = corner.column + column;
      const bool exists = column < a.tile_columns && row < a.tile_rows && filter < a.filters &&
                          n < a.batch && y < a.out_height && x < a.out_width;
      const u64 index = ((u64)n * a.out_height + y) * a.out_width + x;
      const u64 target = index * a.direct_stride + filter;
      const u64 source = index * a.residual_stride + filter;
      targets[i] = exists ? a.direct + target * itemsize(OUTPUT) : nullptr;
      sources[i] = a.residual + (exists ? source * itemsize(RESIDUAL) : 0);
      asm volatile("" : "+l"(targets[i]));  // now, while the previous kernel runs
    }
  }

  DEVICE void fetch_residuals() {
#pragma unroll
    for (int i = 0; i < 2 * OWN * HAS_RESIDUAL; i++)
      asm volatile("ld.global.u%2 %0, [%1];"
                   : "=r"(residuals[i]) : "l"(sources[i]), "n"(16 * itemsize(RESIDUAL)) : "memory");
  }

  // Leaves the totals of this block's octets of pixels at the start of `sums`.
  static DEVICE void exchange(Sums& sums, Ring inbox) {
    const u32 own_place = inbox.buffer() + threadIdx.x % 128 * sizeof(float4);
#pragma unroll
    for (u32 octet = 0; octet < OCTETS; octet++)
      asm volatile(
          "{.reg .u32 place, barrier; mapa.shared::cluster.u32 place, %0, %2;"
          "mapa.shared::cluster.u32 barrier, %1, %2;"
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
          " [place], {%3, %4, %5, %6}, [barrier];}"
          ::"r"(own_place + (octet / SHARES * SHARES + own_share()) * OCTET_BYTES),
          "r"(inbox.filled()), "r"(octet % SHARES), "r"(bits_of(sums[4 * octet])),
          "r"(bits_of(sums[4 * octet + 1])), "r"(bits_of(sums[4 * octet + 2])),
          "r"(bits_of(sums[4 * octet + 3])) : "memory");
    inbox.await_filled();
#pragma unroll
    for (u32 part = 0; part < OWN * SHARES; part++) {
      u32 v[4];
      asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])
                   : "r"(own_place + part * OCTET_BYTES) : "memory");
#pragma unroll
      for (u32 i = 0; i < 4; i++) {
        Sum& total = sums[part / SHARES * 4 + i];
        total = part % SHARES ? total + sum_from(v[i]) : sum_from(v[i]);
      }
    }
  }

  DEVICE void finish(const Arguments& a, Sums& sums, const Filters& filters, Ring inbox) const {
    if (SPLITS > 1) exchange(sums, inbox);
#pragma unroll
    for (u32 i = 0; i < 2 * OWN; i++) {
      const float2 residual = widen_residuals(RECIPE, a.numbers, residuals[i]);
      const u32 pair = round_results(RECIPE, filters.result(a, sums, i / 2 * 4 + i % 2, residual.x),
                                     filters.result(a, sums, i / 2 * 4 + i % 2 + 2, residual.y));
      if (is_byte(OUTPUT)) store_if(targets[i], targets[i], (u16)pair);
      else store_if(targets[i], targets[i], pair);
    }
  }
};

// ---- The products

// Teams take tiles in turns from the same rings, so that one multiplies while the other finishes.
DEVICE void compute(const Arguments& a, u32 team, u32 warpgroup, Ring patches, Ring weights,
                    Ring results) {
  const bool leads_warp = threadIdx.x % 32 == 0;
  Sums sums;
  Filters filters;
  SplitEpilogue split;
  if (SPLITS) filters.load(a, first_filter_block(a, blockIdx.x)), split.locate(a), await_cluster();
  await_previous_kernel();
  if (SPLITS) split.fetch_residuals();
  for (u32 tile = blockIdx.x + team * gridDim.x; tile < a.tiles; tile += TEAMS * gridDim.x) {
    if (TEAMS > 1 && tile != blockIdx.x) {
      patches.skip(a.tile_patches, a.by_patch_slots), results.advance();
      weights.skip(stages_of(a, tile - gridDim.x), a.by_weight_slots);
      meet(TURNS + team, 256);
    }
    const u32 block = first_filter_block(a, tile) + warpgroup;
    if (!SPLITS) filters.load(a, block);

    // The barriers of the buffers that the stage in flight is the last to read, or 0.
    u32 held_weights = 0, held_patch = 0;
    const auto release = [&] {
      // One lane answers for what its warp has read. The assembler knows the warp to be converged
      // and drops this barrier, so racecheck reports the other lanes' reads of the stage.
      __syncwarp();
      arrive_if(leads_warp && held_weights, held_weights);
      arrive_if(leads_warp && held_patch, held_patch);
    };
    const auto run_stage = [&](Type type) {
      patches.await_filled();
      const u32 patch = descriptor_address(patches.buffer());
      const auto locate = [&](u32 at, int) { return pixels_at(patch + at, 64 * CHUNK_CELLS); };
      return !(start_stage(sums, type, weights, held_weights != 0, locate, [&](u32 flags) {
        release();
        held_weights = weights.drained();
        held_patch = flags & ENDS_PATCH ? patches.drained() : 0;
        weights.advance();
        if (flags & ENDS_PATCH) patches.advance();
        if (TEAMS > 1 && flags & ENDS_TILE && tile + gridDim.x < a.tiles) {
          results.await_filled();  // a barrier tells only neighbouring phases apart
          signal(TURNS + 1 - team, 256);
        }
      }) & ENDS_SUMS);
    };
    const auto sum = [&](Type type) {
      // Written twice so that a stage's positions are not loaded over those still in flight.
      while (run_stage(type) && run_stage(type)) {}
      await_products(sums);
    };
    sum(INPUT);
    if (SUMS_TWICE) {
      release();
      held_weights = held_patch = 0;
      filters.set_aside(sums);
      sum(SHORTCUT_INPUT);
    }
    if (SPLITS) return split.finish(a, sums, filters, results);
    release();

    const u32 buffer = results.buffer() + warpgroup * a.result_block_bytes;
    results.await_filled();
    const auto result = [&](int i, float residual) { return filters.result(a, sums, i, residual); };
    write_results<RESIDUAL, OUTPUT>(RECIPE, a.numbers, buffer + a.residual_start, buffer, result);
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
  if (warp >= 4) {
    clear_patch_slack(a, shared);
    meet(RINGS_READY, THREADS);
    signal_cluster();
    if (MOVES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    const u32 team = TEAMS > 1 ? warp / 4 - 1 : 0, warpgroup = TEAMS > 1 ? 0 : warp / 4 - 1;
    return compute(a, team, warpgroup, patches, weights(warpgroup), results);
  }
  if (MOVES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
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
  } else {
    const bool loads = leads_warp && warp - 2 < WARPGROUPS;
    if (loads) weights(warp - 2).initialise(4);
    announce_ring();
    if (loads) load_weights(a, warp - 2, weights(warp - 2));
  }
  await_cluster();
}
