/* Multiplies a block of dense weights by a panel, a few filters by a few vectors at a time. */

#define FILTERS_AT_ONCE 4
#define WEIGHTS_AHEAD 2048 /* bytes */

/* The filters that are multiplied together. */
typedef struct {
    const float *values, *bias; /* no bias to continue from `saved` */
    vec *saved;
    int64_t first, columns;
    bool finishes; /* or leaves its sums in `saved` */
} Set;

INLINE void multiply_strip(const Tile *tile, const Set *set, int64_t start, const int vectors) {
    const int64_t row_vectors = tile->row_vectors;
    const float *values = set->values, *end = values + set->columns * FILTERS_AT_ONCE;
    const vec *panel = tile->panel + start;
    vec sum[FILTERS_AT_ONCE][STRIP_VECTORS], *saved = set->saved + start;
    if (set->bias) {
        UNROLLED for (int f = 0; f < FILTERS_AT_ONCE; f++)
            EACH_OF(vectors) sum[f][i] = splat(set->bias[f]);
    } else {
        UNROLLED for (int f = 0; f < FILTERS_AT_ONCE; f++)
            EACH_OF(vectors) sum[f][i] = saved[f * row_vectors + i];
    }
    for (; values != end; values += FILTERS_AT_ONCE, panel += row_vectors) {
        prefetch((uintptr_t)values + WEIGHTS_AHEAD, 1);
        UNROLLED for (int f = 0; f < FILTERS_AT_ONCE; f++)
            EACH_OF(vectors) sum[f][i] += values[f] * panel[i];
    }
    if (!set->finishes) {
        UNROLLED for (int f = 0; f < FILTERS_AT_ONCE; f++)
            EACH_OF(vectors) saved[f * row_vectors + i] = sum[f][i];
        return;
    }
    const Tile own = *tile;
    const int64_t first = set->first;
    UNROLLED for (int f = 0; f < FILTERS_AT_ONCE; f++) {
        const int64_t at = (first + f) * own.residual_pitch + start * LANES;
        finish(&own, first + f, start, sum[f], own.residual ? own.residual + at : NULL, vectors);
    }
}

/* Never leaves a single vector for last: its four sums cannot hide a product's latency. */
INLINE int strip_width(int64_t left) {
    return left == STRIP_VECTORS + 1 ? STRIP_VECTORS - 1 : least(left, STRIP_VECTORS);
}

NOINLINE void multiply_strips(const Tile *tile, const Set *set, int64_t start, int64_t end) {
    for (int width; start < end; start += width) {
        width = strip_width(end - start);
        UNROLLED for (int n = 1; n <= STRIP_VECTORS; n++)
            if (width == n) multiply_strip(tile, set, start, n);
    }
}

/* For a vector of one pixel, as in a classifier or at the end of a 7x7 image, the lanes run along
 * the weights instead. `pixel` has its value in each column once for each filter. */
NOINLINE void multiply_pixel(const Tile *tile, const Set *set, const float *pixel, int64_t v) {
    const int64_t floats = set->columns * FILTERS_AT_ONCE;
    vec sum[GROUP] = {0};
    int64_t at = 0;
    for (; at + GROUP * LANES <= floats; at += GROUP * LANES) {
        prefetch((uintptr_t)(set->values + at) + WEIGHTS_AHEAD, GROUP * sizeof(vec));
        EACH_OF(GROUP) sum[i] += load(set->values + at + i * LANES) * load(pixel + at + i * LANES);
    }
    four sums = folded((sum[0] + sum[1]) + (sum[2] + sum[3]));
    for (; at < floats; at += FILTERS_AT_ONCE)
        EACH_OF(FILTERS_AT_ONCE) sums[i] += set->values[at + i] * pixel[at + i];
    EACH_OF(FILTERS_AT_ONCE) {
        vec *saved = set->saved + i * tile->row_vectors + v;
        *saved = splat(sums[i] + (set->bias ? set->bias[i] : (*saved)[0]));
    }
    if (!set->finishes) return;
    multiply_strips(tile, &(Set){set->values, NULL, set->saved, set->first, 0, true}, v, v + 1);
}

/* `pixel` is memory to work in if the last vector has only one, and else NULL. */
NOINLINE void multiply_dense(const Tile *tile, const float *values, int64_t filters,
                             int64_t columns, int flags, int vectors, float *pixel) {
    for (int64_t c = 0; pixel && c < columns; c++)
        EACH_OF(FILTERS_AT_ONCE)
            pixel[c * FILTERS_AT_ONCE + i] = tile->panel[c * tile->row_vectors + vectors - 1][0];
    Forecast forecast = tile->forecast;
    for (int64_t first = 0; first < filters; first += FILTERS_AT_ONCE) {
        const int64_t end = least(first + FILTERS_AT_ONCE, filters);
        for (int64_t f = first; f < end; f++)
            prefetch_for(tile, f, flags, &forecast, vectors * sizeof(vec));
        const int64_t reach = (end - 1) * tile->residual_pitch + vectors * LANES;
        const bool is_whole = end - first == FILTERS_AT_ONCE &&
                              (!tile->residual || reach <= tile->residual_end - tile->residual);
        /* Sums that begin and end here share one place, which stays in L1. */
        vec *saved = tile->sums + (flags == (OPENS | CLOSES) ? 0 : first * tile->row_vectors);
        const Set set = {values + first * columns, flags & OPENS ? tile->bias + first : NULL, saved,
                         first, columns, flags & CLOSES && is_whole && !tile->queue};
        multiply_strips(tile, &set, 0, pixel ? vectors - 1 : vectors);
        if (pixel) multiply_pixel(tile, &set, pixel, vectors - 1);
        if (!(flags & CLOSES) || set.finishes) continue;
        for (int64_t f = first; f < end; f++, saved += tile->row_vectors) {
            vec spare[MOST_VECTORS];
            if (tile->queue) enqueue(tile, f, saved, vectors);
            else finish(tile, f, 0, saved, find_residual(tile, f, spare, vectors), vectors);
        }
    }
}
