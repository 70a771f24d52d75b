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

/* Input that the next gather will read. Each segment fetches a little, behind its arithmetic. */
typedef struct {
    uintptr_t start, channel_bytes;
    int64_t channels, per_segment;
} Forecast;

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
    bool streams;
    Forecast forecast;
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

INLINE void prefetch_for(const Tile *tile, const Segment *coming, Forecast *input, int bytes) {
    for (int64_t i = 0; input->channels && i < input->per_segment; i++, input->channels--) {
        prefetch_outside_l1(input->start, bytes + CACHE_LINE);
        input->start += input->channel_bytes;
    }
    if (!(coming->flags & CLOSES)) return;
    size_t row = coming->filter * sizeof(float);
    if (!tile->streams) prefetch((uintptr_t)tile->out + row * tile->out_pitch, bytes);
    if (tile->residual) prefetch((uintptr_t)tile->residual + row * tile->residual_pitch, bytes);
}

INLINE void multiply(const Tile *shared, const Segment *segment, const Segment *end,
                     const uint16_t *offsets, const float *values, const int vectors) {
    const Tile tile = *shared;
    Forecast forecast = tile.forecast;
    for (; segment < end; segment++) {
        /* The list ends in spare segments, so there is always one ahead to read. */
        prefetch_for(&tile, segment + SEGMENTS_AHEAD, &forecast, vectors * sizeof(vec));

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
        if (tile.activation == RELU) {
            UNROLLED for (int v = 0; v < vectors; v++) sum[v] = relu(sum[v]);
        } else if (tile.activation != IDENTITY) {
            UNROLLED for (int v = 0; v < vectors; v++) spare[v] = sum[v];
            activate(spare, vectors, tile.activation, tile.alpha, tile.beta);
            UNROLLED for (int v = 0; v < vectors; v++) sum[v] = spare[v];
        }
        vec *out = (vec *)(tile.out + filter * tile.out_pitch);
        if (tile.streams) {
            UNROLLED for (int v = 0; v < vectors; v++) stream(out + v, sum[v]);
        } else {
            UNROLLED for (int v = 0; v < vectors; v++) out[v] = sum[v];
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
