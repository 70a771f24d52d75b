/* A tile of output pixels: what it reads ahead, and how its sums become results. */

#define QUEUED_VECTORS (8 * WIDE_GROUP)

enum { OPENS = 1, CLOSES = 2 }; /* a block may be the first or the last that a filter uses */

/* Input that the next gather will read. Each filter fetches a little, behind its arithmetic. */
typedef struct {
    uintptr_t start, channel_bytes;
    int64_t channels, per_filter;
} Forecast;

/* Sums that wait to be finished together. One filter's are too few to keep an activation busy. */
typedef struct {
    vec sums[QUEUED_VECTORS];
    int64_t filters[QUEUED_VECTORS], count;
} Queue;

/* Pointers are to the chunk's first filter: at the tile's first pixel, unless it is a patch. */
typedef struct {
    const vec *panel;
    vec *sums; /* of filters that continue in a later block */
    int64_t row_vectors;
    union {
        const float *bias;
        const uint32_t *starts; /* of an 8-bit layer's sums */
    };
    const float *residual, *residual_end;
    float *out;
    int64_t residual_pitch, out_pitch;
    Activation activation;
    bool adds_last;
    bool streams;
    int heeded; /* of the flags; with none, all sums stay in `sums` */
    Forecast forecast;
    const Patch *patch;
    Queue *queue; /* NULL where sums are finished in their registers */
    const Sink *sink; /* in place of `residual` and `out`, where 8 bits are involved */
    int64_t pixels;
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

INLINE void prefetch_input(Forecast *input, int size) {
    for (int64_t i = 0; input->channels && i < input->per_filter; i++, input->channels--) {
        prefetch_outside_l1(input->start, size + CACHE_LINE);
        input->start += input->channel_bytes;
    }
}

/* Rows of bytes need not start at a cache line. Of floats, the rest is left to the processor. */
INLINE void prefetch_sink(const Sink *sink, int64_t filter, int pixels) {
    const uintptr_t out = (uintptr_t)sink->out + filter * sink->out_pitch;
    const uintptr_t residual = (uintptr_t)sink->residual + filter * sink->residual_pitch;
    prefetch(out, pixels), prefetch(out + pixels - 1, 1);
    if (sink->residual) prefetch(residual, pixels), prefetch(residual + pixels - 1, 1);
}

INLINE void prefetch_for(const Tile *tile, int64_t filter, int flags, Forecast *input, int size) {
    prefetch_input(input, size);
    if (!(flags & CLOSES) || tile->sink) return;
    const size_t row = filter * sizeof(float);
    const uintptr_t out = (uintptr_t)tile->out + row * tile->out_pitch;
    const uintptr_t residual = (uintptr_t)tile->residual + row * tile->residual_pitch;
    const Patch *patch = tile->patch;
    if (!patch) {
        if (!tile->streams) prefetch(out, size);
        if (tile->residual) prefetch(residual, size);
        return;
    }
    for (int64_t v = patch->across - 1; v < patch->vectors; v += patch->across) {
        prefetch(out + (patch->out[v] + LANES - 1) * sizeof(float), 1);
        if (tile->residual) prefetch(residual + (patch->residual[v] + LANES - 1) * sizeof(float), 1);
    }
}

/* Of vectors from the tile's `first` on. The activation is at most a clamp. */
INLINE void finish(const Tile *tile, int64_t filter, int64_t first, vec *sum, const float *residual,
                   const int vectors) {
    const Activation activation = tile->activation;
    if (residual && !tile->adds_last) EACH_OF(vectors) sum[i] += load(residual + i * LANES);
    if (activation.code == RELU) {
        EACH_OF(vectors) sum[i] = relu(sum[i]);
    } else if (activation.code == HARDTANH) {
        EACH_OF(vectors) sum[i] = at_most(at_least(sum[i], activation.alpha), activation.beta);
    }
    if (residual && tile->adds_last) EACH_OF(vectors) sum[i] += load(residual + i * LANES);
    vec *out = (vec *)(tile->out + filter * tile->out_pitch) + first;
    if (tile->streams) EACH_OF(vectors) stream(out + i, sum[i]);
    else EACH_OF(vectors) out[i] = sum[i];
}

NOINLINE void add_residuals(const Tile *tile, int64_t vectors) {
    const Patch *patch = tile->patch;
    Queue *queue = tile->queue;
    vec spare[MOST_VECTORS], *sums = queue->sums;
    for (int64_t n = 0; n < queue->count; n++, sums += vectors) {
        if (!patch) {
            const float *residual = find_residual(tile, queue->filters[n], spare, vectors);
            for (int64_t v = 0; v < vectors; v++) sums[v] += load(residual + v * LANES);
            continue;
        }
        const float *channel = tile->residual + queue->filters[n] * tile->residual_pitch;
        for (int64_t v = 0; v < vectors; v++) {
            if (__builtin_expect(!(patch->ragged >> v & 1), 1)) {
                sums[v] += load(channel + patch->residual[v]);
                continue;
            }
            const float *from = read_pixels(channel, patch->residual_bands, patch->pixels[v],
                                            patch->width, spare, FLOATS);
            for (int64_t lane = 0; lane < patch->width; lane++) sums[v][lane] += from[lane];
        }
    }
}

INLINE void write_patch(const Patch *patch, float *channel, const vec *sums, vec low, vec high) {
    const int64_t vectors = patch->vectors;
    const uint32_t ragged = patch->ragged;
    for (int64_t v = 0; v < vectors; v++) {
        const vec x = lowered(raised(sums[v], low), high);
        if (__builtin_expect(!(ragged >> v & 1), 1)) {
            store(channel + patch->out[v], x);
            continue;
        }
        const vec copy = x;
        write_pixels(channel, patch->out_bands, patch->pixels[v], patch->width, &copy, FLOATS);
    }
}

INLINE void drain(const Tile *tile, int64_t vectors) {
    Queue *queue = tile->queue;
    const Sink *sink = tile->sink;
    Rows rows = {(float *)queue->sums, vectors * LANES, queue->count, vectors * LANES, queue->filters};
    /* Whole vectors are quicker, unless they reach past the end of the residual. */
    const int64_t reach = rows.step * size_of(sink->epilogue.residual);
    for (int64_t n = 0; sink->residual && tile->pixels < rows.pixels && n < rows.count; n++)
        if (rows.filters[n] * sink->residual_pitch + reach >
            (const uint8_t *)tile->residual_end - sink->residual)
            rows.pixels = tile->pixels;
    finish_rows(sink, rows);
    queue->count = 0;
}

NOINLINE void empty_queue(const Tile *tile, int64_t vectors) {
    Queue *queue = tile->queue;
    if (tile->sink) return drain(tile, vectors);
    const bool adds_last = tile->residual && tile->adds_last;
    const bool clamps = tile->patch && is_clamp(tile->activation) && !adds_last;
    const Bounds bounds = bounds_of(clamps ? tile->activation : (Activation){IDENTITY});
    if (tile->residual && !adds_last) add_residuals(tile, vectors);
    if (!tile->patch && !tile->streams && !adds_last && vectors % WIDE_GROUP == 0) {
        for (int64_t n = 0; n < queue->count; n++)
            activate((unaligned_vec *)(tile->out + queue->filters[n] * tile->out_pitch),
                     queue->sums + n * vectors, vectors, tile->activation);
        queue->count = 0;
        return;
    }
    if (!clamps) activate(queue->sums, queue->sums, queue->count * vectors, tile->activation);
    if (adds_last) add_residuals(tile, vectors);
    const vec *sums = queue->sums;
    for (int64_t n = 0; n < queue->count; n++, sums += vectors) {
        vec *out = (vec *)(tile->out + queue->filters[n] * tile->out_pitch);
        if (tile->patch) write_patch(tile->patch, (float *)out, sums, bounds.low, bounds.high);
        else if (tile->streams) for (int64_t v = 0; v < vectors; v++) stream(out + v, sums[v]);
        else for (int64_t v = 0; v < vectors; v++) out[v] = opaque(sums[v]);
    }
    queue->count = 0;
}

INLINE void enqueue(const Tile *tile, int64_t filter, const vec *sum, const int vectors) {
    Queue *queue = tile->queue;
    const int64_t count = queue->count++;
    queue->filters[count] = filter;
    EACH_OF(vectors) queue->sums[count * vectors + i] = opaque(sum[i]);
    if ((count + 2) * vectors > QUEUED_VECTORS) empty_queue(tile, vectors);
}
