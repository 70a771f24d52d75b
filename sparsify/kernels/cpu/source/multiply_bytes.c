/* Multiplies a block of 8-bit weights by a panel of bytes, a word of four weights at a time.
 *
 * Sums wrap around, so they are exact wherever the result fits in 32 bits.
 */

#define MOST_SUMS (4 * MOST_BYTE_VECTORS)
#define FLAG_BITS 2 /* above them, a segment's flags count the doubles that it starts with */

INLINE const bytes *row_at(const void *panel, uint16_t offset) {
    return (const bytes *)((const char *)panel + (size_t)offset * OFFSET_UNIT);
}

/* Four weights anywhere in the block take four offsets, and their rows are interleaved here. A run
 * of four takes one, of a row of words. */
INLINE void multiply_words(const Tile *tile, const Segment *segment, const Segment *end,
                           const uint16_t *offsets, const uint32_t *values, const int vectors,
                           const bool in_runs) {
    Forecast forecast = tile->forecast;
    const void *panel = tile->panel;
    const int heeded = tile->heeded;
    const Sink sink = *tile->sink;
    const bool rounds_here = vectors >= 4 && sink.rounding.is_plain &&
                             (!sink.residual || tile->pixels >= vectors * LANES);
    for (; segment < end; segment++) {
        const int64_t filter = segment->filter;
        const int flags = segment->flags & heeded;
        prefetch_input(&forecast, vectors * LANES);
        const Segment *coming = segment + SEGMENTS_AHEAD;
        if (coming->flags & CLOSES) prefetch_sink(&sink, coming->filter, vectors * LANES);
        words sum[MOST_SUMS], *saved = (words *)tile->sums + filter * tile->row_vectors;
        if (flags & OPENS) EACH_OF(vectors) sum[i] = splat_word(tile->starts[filter]);
        else EACH_OF(vectors) sum[i] = saved[i];

        const uint32_t *last = values + segment->length;
#if PAIRS_SATURATE
        for (int n = in_runs ? segment->flags >> FLAG_BITS : 0; n; n--, offsets += 2, values += 2) {
            const bytes *a = row_at(panel, offsets[0]), *b = row_at(panel, offsets[1]);
            const words first = splat_word(values[0]), second = splat_word(values[1]);
            __asm__("" : "+r"(a), "+r"(b)); /* or each vector's address would want a register */
            EACH_OF(vectors) sum[i] = double_dot(sum[i], a + i, first, b + i, second);
        }
#endif
        while (values != last) {
            const words weights = splat_word(*values++);
            if (in_runs) {
                const bytes *row = row_at(panel, *offsets++);
                EACH_OF(vectors) sum[i] = dot(sum[i], row[i], weights);
                continue;
            }
            const bytes *a = row_at(panel, offsets[0]), *b = row_at(panel, offsets[1]);
            const bytes *c = row_at(panel, offsets[2]), *d = row_at(panel, offsets[3]);
            offsets += 4;
            UNROLLED for (int v = 0; 4 * v < vectors; v++) {
                bytes x[4];
                interleave(x, a[v], b[v], c[v], d[v]);
                EACH_OF(4) if (4 * v + i < vectors) sum[4 * v + i] = dot(sum[4 * v + i], x[i], weights);
            }
        }
        const bool rounds = flags & CLOSES && rounds_here;
        if (rounds && sink.residual) quantise_sums(&sink, filter, sum, true, vectors);
        else if (rounds) quantise_sums(&sink, filter, sum, false, vectors);
        else if (flags & CLOSES) enqueue(tile, filter, (const vec *)sum, vectors);
        else EACH_OF(vectors) saved[i] = sum[i];
    }
}

NOINLINE void multiply_bytes(const Tile *tile, const Segment *segment, const Segment *end,
                             const uint16_t *offsets, const uint32_t *values, int vectors,
                             bool in_runs) {
#define CASE(n)                                                                                  \
    if (n <= MOST_SUMS && vectors == n) {                                                        \
        if (in_runs) multiply_words(tile, segment, end, offsets, values, least(n, MOST_SUMS), true); \
        else multiply_words(tile, segment, end, offsets, values, least(n, MOST_SUMS), false);    \
    }
    EACH_WIDTH(CASE)
#undef CASE
}

/* A set's sums start from `starts`, or without those from `saved`. */
INLINE void multiply_word_strip(const uint32_t *values, int64_t rows, const bytes *row,
                                int64_t row_vectors, const uint32_t *starts, const words *saved,
                                words *to, int64_t to_step, const int vectors) {
    words sum[FILTERS_AT_ONCE][STRIP_VECTORS];
#define EACH_SUM UNROLLED for (int f = 0; f < FILTERS_AT_ONCE; f++) EACH_OF(vectors)
    if (starts) EACH_SUM sum[f][i] = splat_word(starts[f]);
    else EACH_SUM sum[f][i] = saved[f * row_vectors + i];
    for (; rows--; values += FILTERS_AT_ONCE, row += row_vectors) {
        prefetch((uintptr_t)values + WEIGHTS_AHEAD, 1);
        EACH_SUM sum[f][i] = dot(sum[f][i], row[i], splat_word(values[f]));
    }
    EACH_SUM to[f * to_step + i] = sum[f][i];
#undef EACH_SUM
}

/* As `multiply_pixel`: the lanes run along a set's weights. */
INLINE void multiply_word_pixel(const uint32_t *values, int64_t rows, const words *pixel,
                                const uint32_t *starts, const words *saved, int64_t row_vectors,
                                words *to, int64_t to_step) {
    const int64_t vectors = rows * FILTERS_AT_ONCE / LANES;
    words sum[GROUP] = {0};
    int64_t v = 0;
    const float *weights = (const float *)values;
#define ADD(i) sum[i] = dot(sum[i], (bytes)pixel[v + i], (words)load(weights + (v + i) * LANES))
    for (; v + GROUP <= vectors; v += GROUP) {
        prefetch((uintptr_t)(values + v * LANES) + WEIGHTS_AHEAD, GROUP * sizeof(vec));
        EACH_OF(GROUP) ADD(i);
    }
    for (; v < vectors; v++) ADD(0);
#undef ADD
    if (LANES > FILTERS_AT_ONCE && rows * FILTERS_AT_ONCE % LANES) {
        words last = {0};
        copy_few((uint8_t *)&last, (const uint8_t *)(values + v * LANES),
                 rows * FILTERS_AT_ONCE % LANES * sizeof *values);
        sum[0] = dot(sum[0], (bytes)pixel[v], last);
    }
    const union {
        words whole;
        uint32_t __attribute__((vector_size(16))) parts[LANES / 4];
    } lanes = {sum[0] + sum[1] + sum[2] + sum[3]};
    __typeof__(lanes.parts[0] + 0) sums = lanes.parts[0];
    EACH_OF(LANES / 4 - 1) sums += lanes.parts[i + 1];
    EACH_OF(FILTERS_AT_ONCE)
        to[i * to_step] = splat_word(sums[i] + (starts ? starts[i] : saved[i * row_vectors][0]));
}

/* Only where pairs do not saturate. `pixel` is as for `multiply_dense`. */
NOINLINE void multiply_dense_bytes(const Tile *tile, const uint32_t *values, int64_t filters,
                                   int64_t rows, int flags, int vectors, quad *pixel) {
    for (int64_t r = 0; pixel && r < rows; r++)
        pixel[r] = (quad){0} + ((const bits *)tile->panel)[r * tile->row_vectors + vectors - 1][0];
    const int whole = pixel ? vectors - 1 : vectors;
    Forecast forecast = tile->forecast;
    Queue *queue = tile->queue;
    const int64_t row_vectors = tile->row_vectors, step = flags & CLOSES ? vectors : row_vectors;
    for (int64_t first = 0; first < filters; first += FILTERS_AT_ONCE) {
        words *saved = (words *)tile->sums + first * row_vectors;
        words *to = flags & CLOSES ? (words *)queue->sums + queue->count * vectors : saved;
        for (int64_t f = first; f < least(first + FILTERS_AT_ONCE, filters); f++) {
            prefetch_input(&forecast, vectors * LANES);
            if (!(flags & CLOSES)) continue;
            prefetch_sink(tile->sink, f, vectors * LANES);
            queue->filters[queue->count++] = f;
        }
        const uint32_t *starts = flags & OPENS ? tile->starts + first : NULL;
        for (int at = 0, width; at < whole; at += width) {
            width = strip_width(whole - at);
            UNROLLED for (int n = 1; n <= STRIP_VECTORS; n++)
                if (width == n)
                    multiply_word_strip(values + first * rows, rows, (const bytes *)tile->panel + at,
                                        row_vectors, starts, saved + at, to + at, step, n);
        }
        if (pixel)
            multiply_word_pixel(values + first * rows, rows, (const words *)pixel, starts,
                                saved + whole, row_vectors, to + whole, step);
        if ((queue->count + FILTERS_AT_ONCE) * vectors > QUEUED_VECTORS) empty_queue(tile, vectors);
    }
}
