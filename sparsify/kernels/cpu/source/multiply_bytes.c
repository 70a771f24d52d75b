/* Multiplies a block of 8-bit weights by a panel of bytes, a word of four weights at a time.
 *
 * Sums wrap around, so they are exact wherever the result fits in 32 bits.
 */

#define MOST_SUMS (4 * MOST_BYTE_VECTORS)
#ifndef WORD_STRIP
#define WORD_STRIP (PAIRS_SATURATE && LANES == 8 ? 2 : STRIP_VECTORS)
#endif

/* For each filter of a set, a word that its dense weights leave out, since a pair might saturate. */
typedef struct {
    uint16_t offsets[FILTERS_AT_ONCE];
    uint32_t values[FILTERS_AT_ONCE];
} Spill;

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
    for (; segment < end; segment++) {
        const int64_t filter = segment->filter;
        const int flags = segment->flags & heeded;
        prefetch_input(&forecast, vectors * LANES);
        if (flags & CLOSES) prefetch_sink(tile->sink, filter, vectors * LANES);
        words sum[MOST_SUMS], *saved = (words *)tile->sums + filter * tile->row_vectors;
        if (flags & OPENS) EACH_OF(vectors) sum[i] = splat_word(tile->starts[filter]);
        else EACH_OF(vectors) sum[i] = saved[i];

        for (const uint32_t *last = values + segment->length; values != last;) {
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
        if (flags & CLOSES) enqueue(tile, filter, (const vec *)sum, vectors);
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

/* The filters that are multiplied together. */
typedef struct {
    const uint32_t *values, *starts; /* no starts to continue from `saved` */
    const Spill *spills, *spills_end;
    int64_t word_rows;
    words *saved, *to;
    int64_t to_step;
} WordSet;

INLINE void multiply_word_strip(const Tile *tile, const WordSet *set, int64_t start,
                                const int vectors) {
    const int64_t row_vectors = tile->row_vectors;
    const uint32_t *values = set->values, *end = values + set->word_rows * FILTERS_AT_ONCE;
    const bytes *panel = (const bytes *)tile->panel + start;
    words sum[FILTERS_AT_ONCE][WORD_STRIP];
#define EACH_SUM UNROLLED for (int f = 0; f < FILTERS_AT_ONCE; f++) EACH_OF(vectors)
    if (set->starts) EACH_SUM sum[f][i] = splat_word(set->starts[f]);
    else EACH_SUM sum[f][i] = set->saved[f * row_vectors + start + i];
    for (const bytes *row = panel; values != end; values += FILTERS_AT_ONCE, row += row_vectors) {
        prefetch((uintptr_t)values + WEIGHTS_AHEAD, 1);
        EACH_SUM sum[f][i] = dot(sum[f][i], row[i], splat_word(values[f]));
    }
    for (const Spill *spill = set->spills; PAIRS_SATURATE && spill != set->spills_end; spill++)
        EACH_SUM sum[f][i] =
            dot(sum[f][i], row_at(panel, spill->offsets[f])[i], splat_word(spill->values[f]));
    words *to = set->to + start;
    const int64_t to_step = set->to_step;
    EACH_SUM to[f * to_step + i] = sum[f][i];
#undef EACH_SUM
}

/* `firsts` says where each set's spills start, and where the last one's end. */
NOINLINE void multiply_dense_bytes(const Tile *tile, const uint32_t *values, const Spill *spills,
                                   const int32_t *firsts, int64_t filters, int64_t word_rows,
                                   int flags, int vectors) {
    Forecast forecast = tile->forecast;
    Queue *queue = tile->queue;
    for (int64_t first = 0; first < filters; first += FILTERS_AT_ONCE, firsts++) {
        const int64_t end = least(first + FILTERS_AT_ONCE, filters);
        words *saved = (words *)tile->sums + first * tile->row_vectors;
        WordSet set = {values + first * word_rows, flags & OPENS ? tile->starts + first : NULL,
                       spills + firsts[0], spills + firsts[1], word_rows, saved, saved,
                       tile->row_vectors};
        if (flags & CLOSES) set.to = (words *)queue->sums + queue->count * vectors, set.to_step = vectors;
        for (int64_t f = first; f < end; f++) {
            prefetch_input(&forecast, vectors * LANES);
            if (!(flags & CLOSES)) continue;
            prefetch_sink(tile->sink, f, vectors * LANES);
            queue->filters[queue->count++] = f;
        }
        for (int start = 0, width; start < vectors; start += width) {
            width = least(vectors - start, WORD_STRIP);
            UNROLLED for (int n = 1; n <= WORD_STRIP; n++)
                if (width == n) multiply_word_strip(tile, &set, start, n);
        }
        if ((queue->count + FILTERS_AT_ONCE) * vectors > QUEUED_VECTORS) empty_queue(tile, vectors);
    }
}
