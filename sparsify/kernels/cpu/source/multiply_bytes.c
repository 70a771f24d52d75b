/* Multiplies a block of 8-bit weights by a panel of bytes, a word of four weights at a time.
 *
 * Sums wrap around, so they are exact wherever the result fits in 32 bits.
 */

#define MOST_SUMS (4 * MOST_BYTE_VECTORS)
#define FLAG_BITS 2 /* above them, a segment's flags count the doubles that it starts with */

INLINE const bytes *row_at(const void *panel, uint16_t offset) {
    return (const bytes *)((const char *)panel + (size_t)offset * OFFSET_UNIT);
}

INLINE words splat_word(uint32_t word) { return word + (words){0}; }

/* Four weights anywhere in the block take four offsets, and their rows are interleaved here. A run
 * of four takes one, of a row of words. */
INLINE void multiply_words(const Tile *tile, const Segment *segment, const Segment *end,
                           const uint16_t *offsets, const uint32_t *values, const int vectors,
                           const bool in_runs) {
    Forecast forecast = tile->forecast;
    const void *panel = tile->panel;
    const int heeded = tile->heeded;
    const Sink sink = *tile->sink;
    const bool rounds_here =
        vectors % 4 == 0 && sink.rounding.is_plain && tile->pixels >= vectors * LANES;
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
        if (flags & CLOSES && rounds_here) quantise_sums(&sink, filter, sum, vectors);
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

/* Only where pairs do not saturate. */
NOINLINE void multiply_dense_bytes(const Tile *tile, const uint32_t *values, int64_t filters,
                                   int64_t rows, int flags, int vectors) {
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
        for (int at = 0, width; at < vectors; at += width) {
            width = strip_width(vectors - at);
            UNROLLED for (int n = 1; n <= STRIP_VECTORS; n++)
                if (width == n)
                    multiply_word_strip(values + first * rows, rows, (const bytes *)tile->panel + at,
                                        row_vectors, starts, saved + at, to + at, step, n);
        }
        if ((queue->count + FILTERS_AT_ONCE) * vectors > QUEUED_VECTORS) empty_queue(tile, vectors);
    }
}
