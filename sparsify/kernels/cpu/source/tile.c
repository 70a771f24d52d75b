/* A tile of output pixels: what it reads ahead, and how its sums become results. */

#define MOST_VECTORS 14 /* leaves one of AVX2's 16 registers for the weight */

enum { OPENS = 1, CLOSES = 2 }; /* a block may be the first or the last that a filter uses */

/* Input that the next gather will read. Each filter fetches a little, behind its arithmetic. */
typedef struct {
    uintptr_t start, channel_bytes;
    int64_t channels, per_filter;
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
    Epilogue epilogue;
    bool streams;
    Forecast forecast;
} Tile;

NOINLINE const float *zero_extended(const float *from, const float *end, vec *copy) {
    memset(copy, 0, MOST_VECTORS * sizeof(vec));
    memcpy(copy, from, (end - from) * sizeof(float));
    return (const float *)copy;
}

/* Copies into `spare` where whole vectors would reach past the end of the tensor. */
INLINE const float *find_residual(const Tile *tile, int64_t filter, vec *spare, const int vectors) {
    if (!tile->residual) return NULL;
    const float *residual = tile->residual + filter * tile->residual_pitch;
    if (__builtin_expect(tile->residual_end - residual >= vectors * LANES, 1)) return residual;
    return zero_extended(residual, tile->residual_end, spare);
}

INLINE void prefetch_for(const Tile *tile, int64_t filter, int flags, Forecast *input, int bytes) {
    for (int64_t i = 0; input->channels && i < input->per_filter; i++, input->channels--) {
        prefetch_outside_l1(input->start, bytes + CACHE_LINE);
        input->start += input->channel_bytes;
    }
    if (!(flags & CLOSES)) return;
    size_t row = filter * sizeof(float);
    if (!tile->streams) prefetch((uintptr_t)tile->out + row * tile->out_pitch, bytes);
    if (tile->residual) prefetch((uintptr_t)tile->residual + row * tile->residual_pitch, bytes);
}

INLINE void finish(const Tile *tile, int64_t filter, vec *sum, const float *residual,
                   const int vectors) {
    const Activation activation = tile->epilogue.activation;
    if (residual && !tile->epilogue.adds_last) {
        UNROLLED for (int v = 0; v < vectors; v++) sum[v] += load(residual + v * LANES);
    }
    if (activation.code == RELU) {
        UNROLLED for (int v = 0; v < vectors; v++) sum[v] = relu(sum[v]);
    } else if (activation.code == HARDTANH) {
        UNROLLED for (int v = 0; v < vectors; v++)
            sum[v] = at_most(at_least(sum[v], activation.alpha), activation.beta);
    } else if (activation.code != IDENTITY) {
        vec row[MOST_VECTORS];
        UNROLLED for (int v = 0; v < vectors; v++) row[v] = sum[v];
        activate(row, row, vectors, activation);
        UNROLLED for (int v = 0; v < vectors; v++) sum[v] = row[v];
    }
    if (residual && tile->epilogue.adds_last) {
        UNROLLED for (int v = 0; v < vectors; v++) sum[v] += load(residual + v * LANES);
    }
    vec *out = (vec *)(tile->out + filter * tile->out_pitch);
    if (tile->streams) {
        UNROLLED for (int v = 0; v < vectors; v++) stream(out + v, sum[v]);
    } else {
        UNROLLED for (int v = 0; v < vectors; v++) out[v] = sum[v];
    }
}
