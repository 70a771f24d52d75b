/* Multiplies a block of sparse weights by a panel, with a tile of pixels held in registers. */

#define OFFSET_UNIT 8 /* bytes; the largest scale that an x86 address applies for free */
#define SEGMENTS_AHEAD 4

/* One filter's non-zeros in one block. */
typedef struct {
    uint16_t filter; /* within its chunk */
    uint16_t flags;
    uint32_t length;
} Segment;

INLINE void accumulate(vec *sum, const vec *panel, uint16_t offset, float value,
                       const int vectors) {
    const vec *row = (const vec *)((const char *)panel + (size_t)offset * OFFSET_UNIT);
    __asm__("" : "+r"(row)); /* indexed addresses would split each fused load on Intel */
    UNROLLED for (int v = 0; v < vectors; v++) sum[v] += value * row[v];
}

INLINE void multiply(const Tile *shared, const Segment *segment, const Segment *end,
                     const uint16_t *offsets, const float *values, const int vectors) {
    const Tile tile = *shared;
    Forecast forecast = tile.forecast;
    for (; segment < end; segment++) {
        /* The list ends in spare segments, so there is always one ahead to read. */
        const Segment *coming = segment + SEGMENTS_AHEAD;
        prefetch_for(&tile, coming->filter, coming->flags & tile.heeded, &forecast,
                     vectors * sizeof(vec));

        const int64_t filter = segment->filter;
        const int flags = segment->flags & tile.heeded;
        vec spare[MOST_VECTORS];
        const bool finishes = flags & CLOSES && !tile.queue;
        const float *residual = finishes ? find_residual(&tile, filter, spare, vectors) : NULL;

        vec sum[MOST_VECTORS], *saved = tile.sums + filter * tile.row_vectors;
        if (flags & OPENS) {
            UNROLLED for (int v = 0; v < vectors; v++) sum[v] = splat(tile.bias[filter]);
        } else {
            UNROLLED for (int v = 0; v < vectors; v++) sum[v] = saved[v];
        }

        int64_t i = -(int64_t)segment->length;
        offsets -= i, values -= i;
        if (vectors <= 6) { /* too few sums to hide the latency of an FMA, so keep two sets */
            vec other[MOST_VECTORS];
            UNROLLED for (int v = 0; v < vectors; v++) other[v] = splat(0);
            for (; i < -1; i += 2) {
                accumulate(sum, tile.panel, offsets[i], values[i], vectors);
                accumulate(other, tile.panel, offsets[i + 1], values[i + 1], vectors);
            }
            if (i) accumulate(sum, tile.panel, offsets[i], values[i], vectors);
            UNROLLED for (int v = 0; v < vectors; v++) sum[v] += other[v];
        } else {
            for (; i; i++) accumulate(sum, tile.panel, offsets[i], values[i], vectors);
        }

        if (finishes) {
            finish(&tile, filter, 0, sum, residual, vectors);
        } else if (flags & CLOSES) {
            enqueue(shared, filter, sum, vectors);
        } else {
            UNROLLED for (int v = 0; v < vectors; v++) saved[v] = sum[v];
        }
    }
}

typedef void Multiply(const Tile *, const Segment *, const Segment *, const uint16_t *,
                      const float *);

#define EACH_WIDTH(X) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11) X(12) X(13) X(14)
#define DEFINE(n)                                                                                \
    static void multiply_##n(const Tile *tile, const Segment *segment, const Segment *end,       \
                             const uint16_t *offsets, const float *values) {                     \
        multiply(tile, segment, end, offsets, values, n);                                        \
    }
#define LIST(n) multiply_##n,
EACH_WIDTH(DEFINE)
static Multiply *const MULTIPLY_BY_WIDTH[MOST_VECTORS + 1] = {NULL, EACH_WIDTH(LIST)};
