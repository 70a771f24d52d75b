// From a warp's sums to the results, straight from its registers. The filters are packed so that a
// thread's are neighbours, and eight threads write one run of a pixel's channels.

constexpr int OWN_FILTERS = 2 * BANKS;
typedef Sum Sums[BANKS][ROWS][4];
typedef float Values[2][ROWS][OWN_FILTERS];  // of a thread's two strips

template <Type TYPE>
struct __align__(OWN_FILTERS * itemsize(TYPE)) Elements {
  static constexpr int IN_A_WORD = 4 / itemsize(TYPE);
  u32 words[OWN_FILTERS / IN_A_WORD];
};
typedef Elements<RECIPE.residual> Residuals;
typedef Elements<RECIPE.output> Results;

struct Target : Strip { u32 rows; };  // that exist

struct Epilogue {
  const Arguments& a;
  u32 first_filter, band, column;
  Filter filters[OWN_FILTERS];

  DEVICE Target strip(int which) const {
    const Strip at = locate(a, band, column + which, a.width);
    const bool exists = IS_FLAT ? at.y < a.out_height : at.image < a.batch && at.x < a.out_width;
    return {at, exists && first_filter < a.filters ? a.out_height - at.y : 0};
  }

  DEVICE char* place_in(const View& view, Type type, u32 image, u32 y, u32 x) const {
    return view.at(image, y, x) + first_filter * itemsize(type);
  }

  // Layer 1 is an 8-bit shortcut.
  DEVICE void load_filters(int layer) {
#pragma unroll
    for (int i = 0; i < OWN_FILTERS; i++)
      filters[i] = Filter::at(a.vectors + first_filter + i, a.vector_length, layer);
  }

  // Before the products, which hide the wait.
  DEVICE void prepare() {
    load_filters(0);
#pragma unroll
    for (int i = 0; i < OWN_FILTERS; i++) {
      keep(filters[i].bias);
      if (INT8) keep(filters[i].scale);
    }
    if (RECIPE.residual == Type::none) return;
    // The eight threads that share two strips take a row each.
#pragma unroll
    for (int which = 0; which < 2; which++) {
      const Target own = strip(which);
#pragma unroll
      for (u32 first = 0; first < ROWS; first += 8)
        if (const u32 row = first + threadIdx.x % 32 / 4; row < ROWS && row < own.rows)
          prefetch(place_in(a.residual, RECIPE.residual, own.image, own.y + row, own.x));
    }
  }

  // Scales the sums into `values`, and clears them.
  DEVICE void take(Sums& sums, int layer, Values& values) {
    if (layer) load_filters(layer);
#pragma unroll
    for (int i = 0; i < 2 * ROWS * OWN_FILTERS; i++) {
      const int filter = i % OWN_FILTERS, row = i / OWN_FILTERS % ROWS;
      const int which = i / OWN_FILTERS / ROWS;
      Sum& sum = sums[filter / 2][row][filter % 2 * 2 + which];
      float& value = values[which][row][filter];
      value = scaled(RECIPE, filters[filter], sum, layer ? value : filters[filter].bias);
      sum = 0;
    }
  }

  DEVICE Results rounded(const float (&values)[OWN_FILTERS], const Residuals& residuals) const {
    Results results = {};
#pragma unroll
    for (int i = OWN_FILTERS - 2; i >= 0; i -= 2) {
      const u32 pair = residuals.words[i / Residuals::IN_A_WORD] >> i % Residuals::IN_A_WORD * 8;
      const float2 residual = widen_residuals(RECIPE, a.numbers, pair);
      const float low = finished(RECIPE, a.numbers, values[i], residual.x, filters[i].factor);
      const float high =
          finished(RECIPE, a.numbers, values[i + 1], residual.y, filters[i + 1].factor);
      u32& word = results.words[i / Results::IN_A_WORD];
      word = is_byte(RECIPE.output) ? round_bytes(RECIPE.output, low, high, word)
                                    : round_results(RECIPE, low, high);
    }
    return results;
  }

  DEVICE void finish(const Values& values) const {
    const Target strips[2] = {strip(0), strip(1)};
    const auto tops = [&](const View& view, Type type, char* (&places)[2]) {
#pragma unroll
      for (int i = 0; i < 2; i++)
        places[i] = place_in(view, type, strips[i].image, strips[i].y, strips[i].x);
    };
    char* places[2];
    Residuals residuals[2][ROWS] = {};
    tops(a.residual, RECIPE.residual, places);
#pragma unroll
    for (int i = 0; i < 2 * ROWS * (RECIPE.residual != Type::none); i++) {
      keep(places[i % 2]);
      if (i / 2 < strips[i % 2].rows) residuals[i % 2][i / 2] = *(Residuals*)places[i % 2];
      places[i % 2] += a.residual.row_bytes;
    }
    Results best;
    tops(a.output, RECIPE.output, places);
#pragma unroll
    for (int i = 0; i < 2 * ROWS; i++) {
      const int row = i / 2;
      const Target own = strips[i % 2];
      Results results = rounded(values[i % 2][row], residuals[i % 2][row]);
#pragma unroll
      for (u32& word : results.words) keep(word);  // or each store gets a branch
      keep(places[i % 2]);
      if (KEEPS_UNPOOLED && row < own.rows) *(Results*)places[i % 2] = results;
      places[i % 2] += a.output.row_bytes;
      // To pool, ROWS and the width are even, so that a thread has whole windows.
#pragma unroll
      for (int j = 0; j < OWN_FILTERS / Results::IN_A_WORD; j++)
        best.words[j] =
            i % 4 ? maximum(RECIPE.output, best.words[j], results.words[j]) : results.words[j];
      if (POOLS && i % 4 == 3 && row < own.rows)
        *(Results*)place_in(a.pooled, RECIPE.output, own.image, (own.y + row) / 2, own.x / 2) =
            best;
    }
  }
};
