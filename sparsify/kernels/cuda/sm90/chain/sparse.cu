// The sparse products of chain.cu, in 16 or 8 bits.
//
// Only a product's first operand can be sparse, so here the sums are [filter, pixel], and each
// layer reads the one before from shared memory: the head's results take slots of the ring of
// patches, and the tail reads the body's where they wait to be stored. The warpgroups share out the
// filters, and each follows its own stream of steps. BODY_GROUPS take the body's blocks in turns,
// while the others hold the sums of the two ends: the head, and then the tail.
//
// A barrier tells only neighbouring phases apart, so a warpgroup that uses a ring at all awaits and
// releases every slot of it.

constexpr int END_GROUPS = WARPGROUPS - BODY_GROUPS;
constexpr int BODY_PATCHES = HEAD_BLOCKS + HELD_PATCHES;
constexpr u32 HEAD_WRITTEN = 2;  // a named barrier

DEVICE void load_weights(const Arguments& a, const Chain&, u32 ring, Ring weights) {
  u32 loaded = 0;
  for (u32 tile = blockIdx.x; tile < a.tiles; tile += gridDim.x)
    load_stream(a, ring, weights, loaded);
}

DEVICE void release_if(bool condition, u32 barrier) {
  __syncwarp();
  arrive_if(condition && threadIdx.x % 32 == 0, barrier);
}

DEVICE void release(Ring& ring) { release_if(true, ring.drained()), ring.advance(); }

DEVICE void pass_over(Ring& ring, u32 slots) {
#pragma unroll 1
  for (; slots; slots--) ring.await_filled(), release(ring);
}

// Runs steps up to the end of a patch. That may be several slots of `ring`, from its present one.
DEVICE void sum(Sums& sums, bool adds, Type type, u32 pixel_bytes, const Ring& ring,
                Ring& weights) {
  const u32 first = descriptor_address(ring.buffer()), length = ring.slots * ring.slot_bytes / 16;
  const u32 rest = length - ring.index * ring.slot_bytes / 16;
  const auto locate = [&](u32 offset, int pixel) {
    const u32 address = first + (offset < rest ? offset : offset - length);
    return pixels_at(address + pixel * pixel_bytes / 16, pixel_bytes);
  };
  u32 held = 0;
  const auto meanwhile = [&](u32) {
    release_if(held, held);
    held = weights.drained();
    weights.advance();
  };
  const auto goes_on = [&] {
    return !(start_stage(sums, type, weights, adds || held, locate, meanwhile) & ENDS_PATCH);
  };
  while (goes_on() && goes_on()) {}  // twice, as in convolve.cu
  await_products(sums);
  release_if(true, held);
}

// A thread's two filters of a block.
struct Filters {
  Filter own[2];

  DEVICE Filters(const Arguments& a, u32 block) {
    const float* column = a.bias + first_filter(block * VECTOR_ROWS);
    own[0] = Filter::at(column, 64), own[1] = Filter::at(column + (PAIRED ? 1 : 8), 64);
  }

  template <Type RESIDUAL, Type OUTPUT>
  DEVICE void write(const Sums& sums, Recipe recipe, const Numbers& numbers, u32 block) const {
    write_results<RESIDUAL, OUTPUT>(recipe, numbers, block, block, [&](int i, float residual) {
      const Filter filter = own[i / 2 % 2];
      const float x = scaled(recipe, filter, sums[i], filter.bias);
      return finished(recipe, numbers, x, residual, own[0].factor);
    });
    publish_to_async_units();
  }
};

DEVICE void run_body(const Arguments& a, const Chain& chain, u32 group, Ring patches, Ring weights,
                     Ring results) {
  for (u32 tile = blockIdx.x; tile < a.tiles; tile += gridDim.x) {
    if (HEAD_BLOCKS) pass_over(patches, a.tile_patches - a.shortcut_chunks);
    if (HEAD_BLOCKS) meet_across_branches(HEAD_WRITTEN, 128 * WARPGROUPS);
    Ring unread = patches;
#pragma unroll 1
    for (int i = 0; i < BODY_PATCHES; i++, unread.advance()) unread.await_filled();
    pass_over(results, group);
#pragma unroll 1
    for (u32 block = group; block < chain.body_blocks; block += BODY_GROUPS) {
      const Filters filters(a, HEAD_BLOCKS + block);
      Sums sums;
      sum(sums, false, BODY_INPUT, HEAD_BLOCKS ? BLOCK_BYTES : CHUNK_BYTES, patches, weights);
      const u32 later = chain.body_blocks - 1 - block;
      if (later < BODY_GROUPS)
        for (int i = 0; i < BODY_PATCHES; i++) release(patches);
      results.await_filled();
      filters.write<BODY_RECIPE.residual, BODY_RECIPE.output>(sums, BODY_RECIPE, chain.numbers[1],
                                                              results.buffer());
      arrive_if(true, written(results));
      release(results);
      pass_over(results, min(later, BODY_GROUPS - 1));
    }
    pass_over(results, TAIL_BLOCKS);
  }
}

// Multiplies `slots` slots of a ring into this warpgroup's share of the head or the tail, and calls
// `finish(block, sums, filters)` for each of its blocks.
template <bool IS_TAIL, typename Finish>
DEVICE void run_end(const Arguments& a, u32 first_block, u32 group, Ring& ring, u32 slots,
                    Ring& weights, Finish finish) {
  constexpr int BLOCKS = IS_TAIL ? TAIL_BLOCKS : HEAD_BLOCKS, AT_ONCE = IS_TAIL ? TAIL_SLOTS : 1;
  constexpr int OWN = BLOCKS ? (BLOCKS + END_GROUPS - 1) / END_GROUPS : 1;
  Sums sums[OWN] = {};
  Filters next(a, first_block + min(group, BLOCKS - 1));
#pragma unroll 1
  for (; slots; slots -= AT_ONCE) {
    Ring unread = ring;
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++, unread.advance()) {
      unread.await_filled();
      if (IS_TAIL) wait(written(unread), unread.parity);
    }
#pragma unroll
    for (int i = 0; i < OWN; i++)
      sum(sums[i], true, IS_TAIL ? BODY_RECIPE.output : HEAD_INPUT,
          IS_TAIL ? BLOCK_BYTES : CHUNK_BYTES, ring, weights);
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) release(ring);
  }
#pragma unroll
  for (int i = 0; i < OWN; i++) {
    const u32 block = i * END_GROUPS + group;
    const Filters own = next;
    if (i + 1 < OWN) next = Filters(a, first_block + min(block + END_GROUPS, BLOCKS - 1));
    if (block < BLOCKS) finish(block, sums[i], own);
  }
}

DEVICE void run_ends(const Arguments& a, const Chain& chain, u32 group, Ring patches, Ring weights,
                     Ring results) {
  for (u32 tile = blockIdx.x; tile < a.tiles; tile += gridDim.x) {
    if constexpr (HEAD_BLOCKS > 0) {
      const auto finish = [&](u32 block, const Sums& sums, const Filters& filters) {
        Ring blank = patches;
        for (u32 i = 0; i < block; i++) blank.advance();
        blank.await_filled();
        filters.write<Type::none, HEAD_RECIPE.output>(sums, HEAD_RECIPE, chain.numbers[0],
                                                      blank.buffer());
      };
      run_end<false>(a, 0, group, patches, a.tile_patches - a.shortcut_chunks, weights, finish);
      meet_across_branches(HEAD_WRITTEN, 128 * WARPGROUPS);
      pass_over(patches, BODY_PATCHES);
    }
    if constexpr (TAIL_BLOCKS > 0) {
      u32 passed = 0;
      const auto finish = [&](u32 block, const Sums& sums, const Filters& filters) {
        pass_over(results, block - passed);
        results.await_filled();
        filters.write<Type::none, TAIL_RECIPE.output>(sums, TAIL_RECIPE, chain.numbers[2],
                                                      results.buffer());
        arrive_if(true, written(results));
        release(results);
        passed = block + 1;
      };
      const u32 blocks = chain.body_blocks;
      run_end<true>(a, HEAD_BLOCKS + blocks, group, results, blocks, weights, finish);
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
  await_previous_kernel();
}

DEVICE void compute(const Arguments& a, const Chain& chain, u32 warpgroup, Ring patches,
                    Ring weights, Ring results) {
  if (warpgroup < BODY_GROUPS) {
    take_registers<BODY_REGISTERS>();
    run_body(a, chain, warpgroup, patches, nth(weights, warpgroup), results);
  } else {
    take_registers<END_REGISTERS>();
    run_ends(a, chain, warpgroup - BODY_GROUPS, patches, nth(weights, warpgroup), results);
  }
}
