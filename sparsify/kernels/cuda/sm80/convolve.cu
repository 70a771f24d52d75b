// Convolution with `mma` or `mma.sp`: sums[filter, pixel] += weights * patch.
//
// A warp computes BANKS x 16 filters for 8 strips of ROWS pixels, which tiling.py describes. A unit
// is one product for each bank and row. From one unit to the next the pixels in registers slide
// down the strips, so each is read from shared memory once for all the rows of the filter.
//
// `Variant` in program.py defines the capitalised names that are not defined here, and a `Pass` for
// the layer (`Body`) and for its `Shortcut`.

constexpr u32 STRIPS = 8 * PIXEL_WARPS, THREADS = 32 * FILTER_WARPS * PIXEL_WARPS * SPLITS;
constexpr u32 VALUES_BYTES = 512, SECOND_STEP_BYTES = VALUES_BYTES + 128;
// Of 16-bit weights, two threads in each four hold one bank's positions, and two the next bank's.
constexpr int BANKS_IN_A_WORD = INT8 ? 1 : 2, POSITION_WORDS = BANKS / BANKS_IN_A_WORD;
constexpr u32 UNIT_BYTES = BANKS * VALUES_BYTES + SPARSE * POSITION_WORDS * 128;
constexpr u32 NOWHERE = 1u << 31;  // a row that no image has

// A unit's note has a bit for each bank that takes a second step, then the same for the next unit.
constexpr u32 NEXT_UNIT = 4, IS_EMPTY = 1 << 8;
struct Unit { uint4 values[BANKS]; u32 positions[POSITION_WORDS], note; };

struct Place {
  u32 filter_tile, band, column;  // of the block's first strip
  u32 filter_warp, pixel_warp, split;
};

// A column of a patch is a run of 128-byte lines, whose 16-byte parts are swizzled by its strip's
// number. Neighbours differ in the high bit, since one copy may fill half a line of each.
DEVICE u32 swizzle(u32 strip) { return (strip % 2 * 4 + strip / 2 % 4) * 16; }
DEVICE u32 further(u32 address, u32 bytes) { return (address ^ bytes & 64) + (bytes & ~127u); }

// A stage's tap, and its slots in the two rings. A tap that is not shifted begins a new patch.
template <class Pass>
struct Cursor {
  static constexpr u32 PATCHES_BYTES = Pass::PATCH_SLOTS * Pass::PATCH_BYTES;
  u32 tap = 0, patch = 0, weights = 0;

  static DEVICE void step(u32& place, u32 size, u32 count) {
    place = count == 1 || place == (count - 1) * size ? 0 : place + size;
  }

  DEVICE u32 patch_start() const { return shared_start() + patch; }
  DEVICE u32 weights_start() const { return shared_start() + PATCHES_BYTES + weights; }

  DEVICE void advance() {
    step(tap, 1, Pass::TAPS);
    step(weights, Pass::STAGE_BYTES, Pass::STAGE_SLOTS);
    if (Pass::shift(tap) == 0) step(patch, Pass::PATCH_BYTES, Pass::PATCH_SLOTS);
  }
};

// A thread's share of the copies. In each sweep it takes 16 bytes of every pixel in one column.
template <class Pass>
struct Loader {
  static constexpr u32 PARTS = Pass::PIXEL_BYTES / 16;
  static constexpr int WHOLE_COPIES = Pass::STAGE_BYTES / (16 * THREADS);
  struct Column { char* top; u32 target, y, x; bool is_read; } columns[Pass::SWEEPS];
  const Source& s;
  Cursor<Pass> to;
  const char* stage;
  u32 channel = threadIdx.x % PARTS * 16;  // in bytes
  bool is_loading = true;  // there is such a stage

  DEVICE Loader(const Arguments& a, const Source& s, Place place) : s(s) {
    stage = s.stages + (u64)place.filter_tile * s.stage_count * Pass::STAGE_BYTES;
#pragma unroll
    for (u32 sweep = 0; sweep < Pass::SWEEPS; sweep++) {
      Column& own = columns[sweep];
      const u32 column = (sweep * THREADS + threadIdx.x) / PARTS;
      const Strip at = locate(a, place.band, place.column + column, s.band_columns);
      const u32 strip = column - (at.band - place.band) * Pass::HALO, y = at.y * Pass::STRIDE_H;
      own.is_read = strip < STRIPS + Pass::HALO && column < Pass::PATCH_BYTES / Pass::COLUMN_BYTES;
      own.x = at.x * Pass::STRIDE_W;
      own.y = at.image < a.batch ? y : NOWHERE;
      own.top = s.input.at(at.image, y, 0);
      own.target = column * Pass::COLUMN_BYTES + (channel ^ swizzle(strip));
    }
  }

  DEVICE void copy_patch() const {
#pragma unroll
    for (const Column& own : columns) {
      if (!is_loading || Pass::shift(to.tap) || !own.is_read) continue;
      const u32 x = own.x + Pass::left(to.tap);
      u32 y = x < s.width && channel < s.channel_bytes ? own.y : NOWHERE;
      char* from = own.top + (x * s.input.pixel_bytes + channel);
      keep(y);
#pragma unroll
      for (int row = 0; row < Pass::PATCH_ROWS; row++) {
        from += (Pass::row(row) - (row ? Pass::row(row - 1) : 0)) * s.input.row_bytes;
        keep(from);
        const bool exists = y + Pass::row(row) < s.height;
        copy_if(true, further(to.patch_start() + own.target, row * Pass::PIXEL_BYTES),
                Pass::HAS_PADDING && !exists ? s.padding : from, Pass::HAS_PADDING || exists);
      }
    }
  }

  // One of `turns` equal parts, which go between the products.
  DEVICE void copy_weights(int turn, int turns) const {
    // A warp's copies are adjacent, so that their addresses differ by what an instruction can hold.
    const u32 own = (threadIdx.x / 32 * WHOLE_COPIES * 32 + threadIdx.x % 32) * 16;
    const u32 rest = (WHOLE_COPIES * THREADS + threadIdx.x) * 16;
#pragma unroll
    for (int i = 0; i < WHOLE_COPIES; i++)
      if (i * turns / WHOLE_COPIES == turn)
        copy_if(is_loading, to.weights_start() + own + i * 512, stage + own + i * 512);
    if (turn == 0 && Pass::STAGE_BYTES % (16 * THREADS))
      copy_if(is_loading && rest < Pass::STAGE_BYTES, to.weights_start() + rest, stage + rest);
  }

  DEVICE void commit() {
    commit_copies();
    to.advance();
    stage += Pass::STAGE_BYTES;
    if (to.tap == 0) channel += Pass::PIXEL_BYTES;
  }
};

// A warp's second steps. They come in bursts, for which a ring would always have to keep room. So
// they go from global memory straight to registers, one unit ahead.
struct SecondSteps {
  const char* next;
  uint4 values[BANKS];
  u32 positions[BANKS];

  DEVICE SecondSteps(const Source& s, Place place) {
    if (!HAS_CONFLICTS) return;
    const u32 run = (place.filter_tile * SPLITS + place.split) * FILTER_WARPS + place.filter_warp;
    const uint4 own = __ldg(s.second_steps + run);  // its line, its bytes, the first unit's banks
    next = (const char*)s.second_steps + own.x * 128ull;
#pragma unroll 1
    for (u32 at = (place.pixel_warp * 32 + threadIdx.x % 32) * 128; at < own.y; at += STRIPS * 512)
      prefetch(next + at);
    load(own.z);
  }

  DEVICE void load(u32 banks) {
#pragma unroll
    for (int bank = 0; bank < BANKS; bank++) {
      if (!(banks >> bank & 1)) continue;
      values[bank] = __ldg((const uint4*)next + threadIdx.x % 32);
      positions[bank] = __ldg((const u32*)(next + VALUES_BYTES) + threadIdx.x % 32);
      next += SECOND_STEP_BYTES;
    }
  }
};

template <class Pass>
DEVICE void accumulate(const Arguments& a, const Source& s, Place place, Sums& sums) {
  constexpr int LAST = Pass::UNITS - 1;
  // With two slots, a stage must arrive while the one before it runs.
  constexpr int COPYING_UNITS = STAGES > 2 && LAST > 0 ? LAST : 1;
  Loader<Pass> loader(a, s, place);
#pragma unroll
  for (int stage = 0; stage < STAGES - 1; stage++) {
    if (stage < Pass::STAGE_SLOTS) loader.copy_weights(0, 1), loader.copy_patch();
    loader.commit();
  }
  SecondSteps seconds(s, place);

  Cursor<Pass> from;
  const u32 lane = threadIdx.x % 32, strip = place.pixel_warp * 8 + lane % 8;
  const u32 column = strip + (place.column + strip) / a.width * Pass::HALO;
  const u32 first_unit = (place.split * FILTER_WARPS + place.filter_warp) * Pass::UNITS;
  const auto own_column = [&] {
    const u32 shift = Pass::shift(from.tap), top = (column + shift) * Pass::COLUMN_BYTES;
    return from.patch_start() + further(top + (lane / 8 * 16 ^ swizzle(strip + shift)),
                                        place.split * (Pass::PIXEL_BYTES / SPLITS));
  };
  u32 top = own_column();
  const auto load_row = [&](int number, int row) {
    return load_pixels(further(top, Pass::offset(number) + row * Pass::PIXEL_BYTES));
  };
  const auto load_unit = [&](int number) {
    Unit unit = {};
    const u32 at = from.weights_start() + (first_unit + number) * UNIT_BYTES;
    const u32 notes = from.weights_start() + SPLITS * FILTER_WARPS * Pass::UNITS * UNIT_BYTES;
    if (HAS_CONFLICTS || HAS_GAPS) unit.note = load_word(notes + 4 * (first_unit + number));
    if (SPARSE)
      load_words(at + BANKS * VALUES_BYTES + lane * sizeof unit.positions, unit.positions);
#pragma unroll
    for (int bank = 0; bank < BANKS; bank++)
      unit.values[bank] = load_vector(at + bank * VALUES_BYTES + lane * 16);
    return unit;
  };

  await_copies<STAGES - 2>();
  Unit unit = load_unit(0);
  uint4 pixels[ROWS];
#pragma unroll
  for (int row = 0; row < ROWS; row++) pixels[row] = load_row(0, row);

  const auto take_second_steps = [&] {
    if (!HAS_CONFLICTS || unit.note % IS_EMPTY == 0) return;
#pragma unroll
    for (int bank = 0; bank < BANKS; bank++) {
      if (!(unit.note >> bank & 1)) continue;
#pragma unroll
      for (int row = 0; row < ROWS; row++)
        multiply<Pass::IS_UNSIGNED>(sums[bank][row], seconds.values[bank], seconds.positions[bank],
                                    pixels[row], 0);
    }
    seconds.load(unit.note >> NEXT_UNIT);
  };
  // Meanwhile it loads the next unit, and the rows of pixels that the two do not share.
  const auto run_unit = [&](int number, bool multiplies, bool loads) {
    const int next = (number + 1) % Pass::UNITS, slide = loads ? Pass::slide(number) : 0;
    const Unit following = loads ? load_unit(next) : unit;
    uint4 fresh[ROWS];
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
#pragma unroll
      for (int bank = 0; bank < BANKS; bank++)
        if (multiplies)
          multiply<Pass::IS_UNSIGNED>(sums[bank][row], unit.values[bank],
                                      unit.positions[bank / BANKS_IN_A_WORD], pixels[row],
                                      SPARSE ? bank % BANKS_IN_A_WORD : number % 2);
      if (row < slide) fresh[row] = load_row(next, ROWS - slide + row);
      if (next) loader.copy_weights(number * ROWS + row, COPYING_UNITS * ROWS);
    }
#pragma unroll
    for (int row = 0; row < ROWS; row++)
      pixels[row] = row + slide < ROWS ? pixels[row + slide] : fresh[row + slide - ROWS];
    unit = following;
  };
  const auto take_first_steps = [&](int number, bool loads) {
    if (HAS_GAPS && unit.note & IS_EMPTY) run_unit(number, false, loads);
    else run_unit(number, true, loads);
  };

#pragma unroll 1
  for (u32 stages_left = s.stage_count;;) {
    loader.is_loading = stages_left >= STAGES;
    loader.copy_patch();
    if (LAST == 0) loader.copy_weights(0, 1);
#pragma unroll
    for (int number = 0; number < LAST; number++)
      take_second_steps(), take_first_steps(number, true);
    take_second_steps();
    loader.commit();
    from.advance();
    top = own_column();
    keep(top);
    // The last unit is in registers by now, and hides the start of the next stage. The branch
    // stops the assembler from moving its products before the barrier.
    await_copies<STAGES - 2>();
    if (--stages_left == 0) break;
    take_first_steps(LAST, true);
  }
  take_first_steps(LAST, false);
}

// Each split has summed its share of the channels. The first takes the others' sums.
DEVICE void gather_splits(Place place, Sums& sums) {
  constexpr u32 SHARE = THREADS / SPLITS, SHARE_BYTES = SHARE * sizeof(Sums);
  const u32 own = shared_start() + threadIdx.x % SHARE * 16;
#pragma unroll
  for (int i = 0; i < BANKS * ROWS; i++) {
    const Sum(&four)[4] = sums[i / ROWS][i % ROWS];
    if (place.split)
      store_vector(own + (place.split - 1) * SHARE_BYTES + i * SHARE * 16,
                   {bits_of(four[0]), bits_of(four[1]), bits_of(four[2]), bits_of(four[3])});
  }
  await_copies<0>();
  if (place.split) return;
#pragma unroll
  for (int i = 0; i < (SPLITS - 1) * BANKS * ROWS; i++) {
    Sum(&four)[4] = sums[i / ROWS % BANKS][i % ROWS];
    const uint4 v = load_vector(own + i * SHARE * 16);
    four[0] += as_sum(v.x), four[1] += as_sum(v.y), four[2] += as_sum(v.z), four[3] += as_sum(v.w);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
ENTRY_POINT(const __grid_constant__ Arguments a) {
  // Neighbouring blocks share pixels.
  const u32 warp = own_warp(), tile = blockIdx.x / a.filter_tiles;
  const u32 band = IS_FLAT ? tile * STRIPS : tile * STRIPS / a.width;
  const Place place{blockIdx.x % a.filter_tiles, band, IS_FLAT ? 0 : tile * STRIPS % a.width,
                    warp % FILTER_WARPS, warp / FILTER_WARPS % PIXEL_WARPS,
                    SPLITS > 1 ? warp / (FILTER_WARPS * PIXEL_WARPS) : 0};
  const u32 bank = (place.filter_tile * FILTER_WARPS + place.filter_warp) * BANKS;
  Epilogue epilogue{a, 16 * bank + threadIdx.x % 32 / 4 * OWN_FILTERS, place.band,
                          place.column + 8 * place.pixel_warp + threadIdx.x % 4 * 2};
  epilogue.prepare();

  Sums sums = {};
  Values values = {};
  accumulate<Body>(a, a.sources[0], place, sums);
#if HAS_SHORTCUT
  if (INT8) {  // its sums have another scale
    if (SPLITS > 1) gather_splits(place, sums);
    epilogue.take(sums, 0, values);
  }
  if (INT8 && SPLITS > 1) await_copies<0>();
  accumulate<Shortcut>(a, a.sources[1], place, sums);
#endif
  if (SPLITS > 1) gather_splits(place, sums);
  if (place.split) return;
  epilogue.take(sums, INT8 && HAS_SHORTCUT, values);
  epilogue.finish(values);
}
