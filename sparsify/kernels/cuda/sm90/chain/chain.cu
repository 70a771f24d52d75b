// Up to four layers as one kernel: tail(body(head(x)) + shortcut or residual).
//
// The body is computed a block of 64 filters at a time, which is stored and at once added into the
// tail. This file moves the tensors. dense.cu or sparse.cu follows it, with the products.
//
// program.py defines the capitalised names that are not defined here.

constexpr u32 BLOCK_BYTES = INTEGERS ? 64 : 128;  // of a pixel's 64 channels
constexpr u32 CHUNK_BYTES = CHUNK_BLOCKS * BLOCK_BYTES;  // of a pixel in a patch
constexpr u32 MAX_TAPS = 49;
constexpr bool HAS_RESIDUAL = BODY_RECIPE.residual != Type::none;

// Mirrors `Chain` in arguments.py. `Arguments` describes the first layer's input, and the body.
struct Chain {
  Numbers numbers[3];  // of head, body and tail
  u32 zero, body_blocks, taps;
  u32 tap_offsets[MAX_TAPS];  // in units of 16 bytes, with ENDS_TAPS on a patch's last
};

// A result slot is "vacant" once it has been stored and read, "filled" once it holds the residual,
// and "written" once the warpgroups have replaced that with the result.
DEVICE u32 written(const Ring& results) { return results.filled() + RING_BARRIER_BYTES; }

// The rings of weights lie side by side.
DEVICE Ring nth(const Ring& first, u32 ring) {
  return {first.buffers + ring * first.slots * first.slot_bytes, first.slot_bytes, first.slots,
          first.barriers + ring * RING_BARRIER_BYTES};
}

DEVICE void load_weights(const Arguments& a, const Chain& chain, u32 ring, Ring weights);
DEVICE void compute(const Arguments& a, const Chain& chain, u32 warpgroup, Ring patches,
                    Ring weights, Ring results);

// ---- Copies, each run by one thread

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

// The grid is persistent. The first warps copy. `addend` is the residual, or the shortcut's input.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
ENTRY_POINT(const __grid_constant__ TensorMap input, const __grid_constant__ TensorMap body,
            const __grid_constant__ TensorMap addend, const __grid_constant__ TensorMap tail,
            const __grid_constant__ Arguments a, const __grid_constant__ Chain chain) {
  extern __shared__ __align__(1024) char shared[];
  const u32 patch_buffers = __cvta_generic_to_shared(shared);
  const u32 result_buffers = patch_buffers + a.patch_slots * a.patch_slot_bytes;
  const u32 weight_buffers = result_buffers + a.result_slots * a.result_block_bytes;
  const u32 barriers = weight_buffers + WEIGHT_RINGS * a.weight_slots * WEIGHT_SLOT_BYTES;
  const Ring patches{patch_buffers, a.patch_slot_bytes, a.patch_slots, barriers};
  const Ring results{result_buffers, a.result_block_bytes, a.result_slots,
                     barriers + RING_BARRIER_BYTES};
  const Ring weights{weight_buffers, WEIGHT_SLOT_BYTES, a.weight_slots,
                     barriers + 3 * RING_BARRIER_BYTES};

  constexpr u32 COPY_WARPS = THREADS / 32 - 4 * WARPGROUPS;
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const bool leads_warp = threadIdx.x % 32 == 0;
  if (warp < COPY_WARPS) {
    const u32 ring = WEIGHT_RINGS > 1 ? warp - 3 : 0;
    if (leads_warp) {
      if (warp == 0) prefetch(input), patches.initialise(PATCH_READERS);
      if (warp == 1) prefetch(addend), results.initialise(RESULT_READERS);
      if (warp == 2) prefetch(body), prefetch(tail);
      if (warp == 2) Ring{0, 0, 0, written(results)}.initialise(1, RESULT_WRITERS);
      if (warp - 3 < WEIGHT_RINGS) nth(weights, ring).initialise(4 * WARPGROUPS / WEIGHT_RINGS);
    }
    if (COPY_WARPS > 4 && warp >= 4) clear_patch_slack(a, shared);
    __syncwarp();
    meet_across_branches(RINGS_READY, THREADS);
    if (WARPGROUPS > 1) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COPY_REGISTERS));
    if (!leads_warp) return;
    if (warp == 0) load_patches<BLANK_PATCHES>(a, input, addend, patches);
    else if (warp == 1) load_residuals(a, chain, addend, results);
    else if (warp == 2) store_results(a, chain, body, tail, results);
    else if (warp - 3 < WEIGHT_RINGS) load_weights(a, chain, ring, nth(weights, ring));
  } else {
    clear_patch_slack(a, shared);
    meet_across_branches(RINGS_READY, THREADS);
    compute(a, chain, (warp - COPY_WARPS) / 4, patches, weights, results);
  }
}
