/* Multiplies a block of dense weights by a panel, a few filters by a few vectors at a time. */

#define FILTERS_AT_ONCE 4
#if defined(__AVX512F__) || defined(__aarch64__)
#define STRIP_VECTORS 6 /* 24 sums in 32 registers */
#else
#define STRIP_VECTORS 3 /* 12 sums in 16 */
#endif
#define WEIGHTS_AHEAD 2048 /* bytes */

/* `bias` is NULL to continue from `saved`. */
INLINE void multiply_strip(const vec *panel, vec *saved, int64_t row_vectors, const float *bias,
                           const float *values, int64_t columns, const int vectors) {
    vec sum[FILTERS_AT_ONCE][STRIP_VECTORS];
    UNROLLED for (int f = 0; f < FILTERS_AT_ONCE; f++)
        UNROLLED for (int v = 0; v < vectors; v++)
            sum[f][v] = bias ? splat(bias[f]) : saved[f * row_vectors + v];
    const float *end = values + columns * FILTERS_AT_ONCE;
    for (; values != end; values += FILTERS_AT_ONCE, panel += row_vectors) {
        prefetch((uintptr_t)values + WEIGHTS_AHEAD, 1);
        UNROLLED for (int f = 0; f < FILTERS_AT_ONCE; f++)
            UNROLLED for (int v = 0; v < vectors; v++) sum[f][v] += values[f] * panel[v];
    }
    UNROLLED for (int f = 0; f < FILTERS_AT_ONCE; f++)
        UNROLLED for (int v = 0; v < vectors; v++) saved[f * row_vectors + v] = sum[f][v];
}

NOINLINE void multiply_strips(const vec *panel, vec *saved, int64_t row_vectors, const float *bias,
                              const float *values, int64_t columns, int vectors) {
    for (int width; vectors; vectors -= width, panel += width, saved += width) {
        /* Never leaves a single vector for last: its four sums cannot hide an FMA's latency. */
        width = vectors == STRIP_VECTORS + 1 ? STRIP_VECTORS - 1 : least(vectors, STRIP_VECTORS);
        UNROLLED for (int n = 1; n <= STRIP_VECTORS; n++)
            if (width == n) multiply_strip(panel, saved, row_vectors, bias, values, columns, n);
    }
}

NOINLINE void multiply_dense(const Tile *tile, const float *values, int64_t filters,
                             int64_t columns, int flags, int vectors) {
    Forecast forecast = tile->forecast;
    for (int64_t first = 0; first < filters; first += FILTERS_AT_ONCE) {
        int64_t end = least(first + FILTERS_AT_ONCE, filters);
        for (int64_t f = first; f < end; f++)
            prefetch_for(tile, f, flags, &forecast, vectors * sizeof(vec));
        /* Sums that begin and end here share one place, which stays in L1. */
        vec *saved = tile->sums + (flags == (OPENS | CLOSES) ? 0 : first * tile->row_vectors);
        multiply_strips(tile->panel, saved, tile->row_vectors,
                        flags & OPENS ? tile->bias + first : NULL, values + first * columns,
                        columns, vectors);
        for (int64_t f = first; flags & CLOSES && f < end; f++, saved += tile->row_vectors) {
            vec spare[MOST_VECTORS];
            finish(tile, f, saved, find_residual(tile, f, spare, vectors), vectors);
        }
    }
}
