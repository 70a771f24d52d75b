/* Sums over channels at each of Winograd's points: a bundle of filters by a few squares at a time.
 *
 * Filters are transformed here, into L1, so memory holds nine floats for each and not thirty-six.
 */

#define DEPTH 32 /* channels in a block; whole bundles */
#define STRIP_SQUARES (2 * STRIP_VECTORS)
#define TAPS 9
#define INPUTS_AHEAD 1536 /* bytes */
#define ROW_PITCH ((DEPTH + 1) * BUNDLE_VECTORS) /* odd bundles spread over the cache's sets */

/* One row of points: `to` is indexed by point and then channel. */
INLINE void transform_filter_row(const unaligned_vec *filters, vec *to, int64_t channels,
                                 const int row) {
    for (int64_t i = 0; i < channels * BUNDLE_VECTORS; i++) {
        const unaligned_vec *g = filters + i;
        const int tap = DEPTH * BUNDLE_VECTORS;
        vec across[3];
        UNROLLED for (int s = 0; s < 3; s++)
            across[s] = filter_at(row, g[s * tap], g[(3 + s) * tap], g[(6 + s) * tap]);
        UNROLLED for (int point = 0; point < PATCH; point++)
            to[point * ROW_PITCH + i] = filter_at(point, across[0], across[1], across[2]);
    }
}

NOINLINE void transform_filters(const unaligned_vec *filters, vec *to, int64_t channels, int row) {
    UNROLLED for (int n = 0; n < PATCH; n++)
        if (row == n) transform_filter_row(filters, to, channels, n);
}

INLINE void multiply_squares(const vec *filters, const float *inputs, vec *saved, int64_t channels,
                             bool opens, const int squares) {
    vec sum[STRIP_SQUARES][BUNDLE_VECTORS];
    UNROLLED for (int s = 0; s < squares; s++)
        UNROLLED for (int v = 0; v < BUNDLE_VECTORS; v++)
            sum[s][v] = opens ? splat(0) : saved[s * BUNDLE_VECTORS + v];
    uintptr_t coming = (uintptr_t)inputs + INPUTS_AHEAD;
    for (const float *end = inputs + channels; inputs != end; inputs++, filters += BUNDLE_VECTORS) {
        prefetch(coming, 1), coming += squares * sizeof(float);
        UNROLLED for (int s = 0; s < squares; s++)
            UNROLLED for (int v = 0; v < BUNDLE_VECTORS; v++)
                sum[s][v] += inputs[s * DEPTH] * filters[v];
    }
    UNROLLED for (int s = 0; s < squares; s++)
        UNROLLED for (int v = 0; v < BUNDLE_VECTORS; v++) saved[s * BUNDLE_VECTORS + v] = sum[s][v];
}

/* The vectors between one point's inputs, or sums, and the next's: odd bundles again. */
INLINE int64_t input_pitch(int64_t squares) { return squares * (DEPTH / LANES) + BUNDLE_VECTORS; }
INLINE int64_t sum_pitch(int64_t squares) { return (squares | 1) * BUNDLE_VECTORS; }

/* One block of channels. `inputs` and `sums` are indexed by point and then square. */
NOINLINE void multiply_points(const unaligned_vec *filters, const vec *inputs, vec *sums,
                              int64_t squares, int64_t channels, bool opens) {
    vec transformed[PATCH][ROW_PITCH];
    const int64_t strips = ceil_div(squares, STRIP_SQUARES);
    const int64_t narrow = squares / strips, wide_strips = squares % strips;
    /* The next block's filters arrive from memory a little at a time, behind the arithmetic. */
    const int64_t block_bytes = TAPS * DEPTH * BUNDLE * sizeof(float);
    const int64_t lines = ceil_div(block_bytes / CACHE_LINE, POINTS * strips);
    uintptr_t coming = (uintptr_t)filters + block_bytes;
    for (int point = 0; point < POINTS; point++) {
        if (point % PATCH == 0) transform_filters(filters, transformed[0], channels, point / PATCH);
        const float *input = (const float *)(inputs + point * input_pitch(squares));
        vec *saved = sums + point * sum_pitch(squares);
        for (int64_t strip = 0; strip < strips; strip++) {
            for (int64_t i = 0; i < lines; i++, coming += CACHE_LINE)
                prefetch_outside_l1(coming, 1);
            int64_t width = narrow + (strip < wide_strips);
            UNROLLED for (int n = 1; n <= STRIP_SQUARES; n++)
                if (width == n)
                    multiply_squares(transformed[point % PATCH], input, saved, channels, opens, n);
            input += width * DEPTH, saved += width * BUNDLE_VECTORS;
        }
    }
}
