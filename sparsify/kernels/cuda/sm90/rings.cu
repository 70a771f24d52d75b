// What convolve.cu and chain.cu share: rings of buffers in shared memory, and patches of the input.

constexpr u32 SHARES = SPLITS ? SPLITS : 1;  // blocks that share the channels of a tile
constexpr u32 MAX_SLOTS = 8, MAX_PATCHES = 16;
constexpr u32 RINGS_READY = 1;  // a named barrier

#if INTEGERS
typedef int Sum;
#else
typedef float Sum;
#endif

// Mirrors `Arguments` in arguments.py.
struct Arguments {
  const char* stages;     // [filter block][share][stages_per_block][STAGE_BYTES]
  const u8* step_counts;  // [filter block][share][stages_per_block + 1], 0 past the last stage
  const float* bias;      // and the other vectors
  char* direct;           // the result that is stored without the copy engine: split, or pooled
  const char* residual;
  u32 direct_stride, residual_stride, filters, batch, out_height, out_width;
  u32 stages_per_block, chunks, chunk_channels, tile_patches;
  u32 shortcut_chunks, shortcut_stride_w, shortcut_stride_h;
  u32 tiles, filter_tiles, column_tiles, row_tiles;
  u32 tile_columns, tile_windows, tile_rows, tile_images, pitch, stride_w, stride_h;
  u32 patch_slots, patch_slot_bytes, patch_bytes;
  u32 result_slots, result_block_bytes, residual_start, residual_bytes, stores, store_bytes;
  u32 weight_slots, keeps_weights, paces_stores;
  Divisor by_filter_tiles, by_column_tiles, by_row_tiles, by_tile_images, by_pitch;
  Divisor by_tile_windows, by_patch_slots, by_weight_slots;
  Numbers numbers;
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

// A deadlock traps after some seconds instead of hanging the GPU. Each try counts for at most 2^20
// cycles: a preempted block comes back much later, or on a multiprocessor with another clock.
DEVICE void wait(u32 barrier, u32 parity) {
  asm volatile(
      "{.reg .pred p; .reg .u32 last, now; .reg .u64 waited;"
      "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra DONE;"
      "mov.u32 last, %%clock; mov.u64 waited, 0;"
      "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra DONE;"
      "mov.u32 now, %%clock; sub.u32 last, now, last; min.u32 last, last, 0x100000;"
      "mad.wide.u32 waited, last, 1, waited; mov.u32 last, now;"
      "setp.lt.u64 p, waited, 0x200000000; @p bra AGAIN;"
      "trap; DONE: }" ::"r"(barrier), "r"(parity) : "memory");
}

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
  DEVICE void skip(u32 count, Divisor by_slots) {
    parity ^= (index + count) / by_slots % 2;
    index = (index + count) % by_slots;
  }
  // Straight-line code in one thread: spread over lanes or in a loop, each barrier costs a fence.
  DEVICE void initialise(u32 readers, u32 writers = 1) const {
#pragma unroll
    for (u32 slot = 0; slot < MAX_SLOTS; slot++) {
      expect_arrivals(barriers + 16 * slot, writers);
      expect_arrivals(barriers + 16 * slot + 8, readers);
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    publish_to_async_units();
  }
};
constexpr u32 RING_BARRIER_BYTES = 16 * MAX_SLOTS;

DEVICE void signal(u32 name, u32 threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

DEVICE void meet(u32 name, u32 threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// `bar.sync` promises that all who wait do so at the same instruction.
DEVICE void meet_across_branches(u32 name, u32 threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

DEVICE void signal_cluster() {
  if (SPLITS > 1) asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

DEVICE void await_cluster() {
  if (SPLITS > 1) __syncwarp();
  if (SPLITS > 1) asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

DEVICE void announce_ring() {
  __syncwarp();
  signal(RINGS_READY, THREADS);
  signal_cluster();
}

// ---- Tiles

DEVICE u32 own_share() { return SPLITS > 1 ? blockIdx.y : 0; }

DEVICE Corner corner_of(const Arguments& a, u32 tile) {
  const u32 place = tile / a.by_filter_tiles, band = place / a.by_column_tiles;
  return {int(band / a.by_row_tiles * a.tile_images),
          int(place % a.by_column_tiles * a.tile_columns),
          int(band % a.by_row_tiles * a.tile_rows)};
}

// ---- Copies, each run by one thread. Boxes are zero-filled and clipped at a tensor's edges.

DEVICE void load_box(u32 buffer, const TensorMap& map, u32 channel, Corner at, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(buffer), "l"(&map), "r"(channel), "r"(at.image),
      "r"(at.column), "r"(at.row), "r"(barrier) : "memory");
}

// `BLANKS` slots, handed over as they are, come between the input's patches and the shortcut's.
template <int BLANKS = 0>
DEVICE void load_patches(const Arguments& a, const TensorMap& input, const TensorMap& shortcut,
                         Ring patches) {
  const u32 step = a.chunk_channels;
  const auto first = [&](u32 chunks) { return chunks * own_share() / SHARES * step; };
  const auto end = [&](u32 chunks) { return chunks * (own_share() + 1) / SHARES * step; };
  const auto load = [&](const TensorMap& map, u32 channel, Corner at, u32 bytes) {
    patches.await_vacant();
    expect_bytes(patches.filled(), bytes);
    load_box(patches.buffer(), map, channel, at, patches.filled());
    patches.advance();
  };
  Corner corner = corner_of(a, blockIdx.x);
  asm volatile("" : "+r"(corner.image), "+r"(corner.column), "+r"(corner.row));  // divide first
  await_previous_kernel();
  admit_next_kernel();
  for (u32 tile = blockIdx.x; tile < a.tiles; corner = corner_of(a, tile += gridDim.x)) {
    const int left = corner.column * a.stride_w, top = corner.row * a.stride_h;
    for (u32 channel = first(a.chunks); channel < end(a.chunks); channel += step)
      for (u32 down = 0; down < a.patches_down; down++)
#pragma unroll 1
        for (u32 across = 0; across < a.patches_across; across++)
          load(input, channel,
               {corner.image, left + a.patch_lefts[across], top + a.patch_tops[down]},
               a.patch_bytes);
    for (int blank = 0; blank < BLANKS; blank++, patches.advance())
      patches.await_vacant(), arrive_if(true, patches.filled());
    corner.column *= a.shortcut_stride_w, corner.row *= a.shortcut_stride_h;
#pragma unroll 1
    for (u32 channel = first(a.shortcut_chunks); channel < end(a.shortcut_chunks); channel += step)
      load(shortcut, channel, corner, a.residual_bytes);
  }
}

DEVICE void load_bytes(u32 buffer, const void* source, u32 bytes, u32 barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      ::"r"(buffer), "l"(source), "r"(bytes), "r"(barrier) : "memory");
}

DEVICE void load_stage(const Ring& weights, const char* stage, u32 bytes) {
  weights.await_vacant();
  expect_bytes(weights.filled(), bytes);
  load_bytes(weights.buffer(), stage, bytes, weights.filled());
}

// ---- For the warps that compute

// The right-hand padding of a patch's last row lies just past its box.
DEVICE void clear_patch_slack(const Arguments& a, char* patches) {
  for (u32 slot = threadIdx.x / 32 - 4; slot < a.patch_slots; slot += THREADS / 32 - 4)
    for (u32 at = a.patch_bytes + threadIdx.x % 32 * 16; at < a.patch_slot_bytes; at += 32 * 16)
      *(uint4*)(patches + slot * a.patch_slot_bytes + at) = make_uint4(0, 0, 0, 0);
  publish_to_async_units();
}

// Descriptors, from addresses in units of 16 bytes. Weights are unswizzled 8x8 matrices.
DEVICE u64 weights_at(u32 address, u32 bytes_of_8_filters) {
  return u64(bytes_of_8_filters / 16) << 32 | (8 << 16) + address;
}

// Pixels are swizzled by their width, which follows the address: a product may start at any pixel,
// with the descriptor's base offset left at 0.
DEVICE u64 pixels_at(u32 address, u32 pixel_bytes = PIXEL_BYTES) {
  return u64(128 / pixel_bytes) << 62 | u64(pixel_bytes / 2) << 32 | (1 << 16) + address;
}
