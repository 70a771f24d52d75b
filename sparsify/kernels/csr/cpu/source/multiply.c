/* Multiplies a block of sparse weights by a panel, with a tile of pixels held in registers. */

#define MOST_VECTORS 14 /* leaves one of AVX2's 16 registers for the weight */
#define OFFSET_UNIT 8   /* bytes; the largest scale that an x86 address applies for free */
#define SEGMENTS_AHEAD 4

enum { OPENS = 1, CLOSES = 2 };

/* One filter's non-zeros in one block. */
typedef struct {
    uint16_t filter; /* within its chunk */
    uint16_t flags;
    uint32_t length;
} Segment;

/* Pointers are to the tile's first pixel in the chunk's first filter. */
typedef struct {
    const vec *panel;
    vec *sums; /* of filters that continue in a later block */
    int64_t row_vectors;
    const float *bias;
    const float *residual, *residual_end;
    float *out;
    int64_t residual_pitch, out_pitch;
    int64_t activation;
    float alpha, beta;
} Tile;

NOINLINE const float *zero_extended(const float *from, const float *end, vec *copy) {
    memset(copy, 0, MOST_VECTORS * sizeof(vec));
    memcpy(copy, from, (end - from) * sizeof(float));
    return (const float *)copy;
}

INLINE void accumulate(vec *sum, const vec *panel, uint16_t offset, float value,
                       const int vectors) {
    const vec *row = (const vec *)((const char *)panel + (size_t)offset * OFFSET_UNIT);
    __asm__("" : "+r"(row)); /* indexed addresses would split each fused load on Intel */
    UNROLLED for (int v = 0; v < vectors; v++) sum[v] += value * row[v];
}

INLINE void multiply(const Tile *shared, const Segment *segment, const Segment *end,
                     const uint16_t *offsets, const float *values, const int vectors) {
    const Tile tile = *shared;
    for (; segment < end; segment++) {
        /* The list ends in spare segments, so this is always there to read. */
        const Segment *coming = segment + SEGMENTS_AHEAD;
        if (coming->flags & CLOSES) {
            prefetch(tile.out + coming->filter * tile.out_pitch, vectors * sizeof(vec));
            if (tile.residual)
                prefetch(tile.residual + coming->filter * tile.residual_pitch,
                         vectors * sizeof(vec));
        }

        const int64_t filter = segment->filter;
        const int flags = segment->flags;
        const float *residual = NULL;
        vec spare[MOST_VECTORS];
        if (flags & CLOSES && tile.residual) {
            residual = tile.residual + filter * tile.residual_pitch;
            if (__builtin_expect(tile.residual_end - residual < vectors * LANES, 0))
                residual = zero_extended(residual, tile.residual_end, spare);
        }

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

        if (!(flags & CLOSES)) {
            UNROLLED for (int v = 0; v < vectors; v++) saved[v] = sum[v];
            continue;
        }
        if (residual) {
            UNROLLED for (int v = 0; v < vectors; v++) sum[v] += load(residual + v * LANES);
        }
        vec *out = (vec *)(tile.out + filter * tile.out_pitch);
        if (tile.activation == RELU) {
            UNROLLED for (int v = 0; v < vectors; v++) out[v] = relu(sum[v]);
            continue;
        }
        UNROLLED for (int v = 0; v < vectors; v++) out[v] = sum[v];
        if (tile.activation) activate(out, vectors, tile.activation, tile.alpha, tile.beta);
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
