/* A convolution as tasks, each one tile of pixels by one chunk of filters. */

/* Tensors of more elements than these are unlikely to be in a cache when they are read. */
#define STREAMED_OUTPUT (3 << 19)
#define FORECAST_INPUT (1 << 20)

typedef struct {
    int64_t segment, weight;
} BlockStart;

/* Mirrors abi.py; blocking.py explains the format. */
struct Weights {
    const BlockStart *starts; /* NULL for dense weights, which have only values */
    const Segment *segments;
    const uint16_t *offsets;
    const void *values, *bias; /* floats; with 8 bits, words and where each filter's sums start */
    int64_t groups, group_filters, group_channels;
    int64_t chunk_filters, block_channels, row_vectors, parts;
    int64_t in_runs; /* the panel is of words */
    PatchShape patches;
    Epilogue epilogue;
};

typedef struct {
    const Prologue *prologue;
    const Doubled *doubled;
    const Weights *weights;
    const Sweep *sweep;
    const void *x;
    int64_t residual_pitch;
    Sink sink;
    int64_t pixels, band_tiles, group_chunks;
    int64_t panel_step; /* vectors for each channel */
    bool streams;
    int64_t parts, part_tasks; /* the blocks may be cut into parts, whose sums are added up last */
    vec *partials;             /* by task */
} Convolution;

/* What one thread works in. */
typedef struct {
    Queue queue;
    Route route, doubled_route;
    Patch patch;
    Sink sink;
    vec *panel, *sums;
    float *pixel;
    int64_t in_panel; /* the first channel of the block that it holds for this tile, or -1 */
} Bench;

/* A band's tiles are as even as can be, unless they are streamed, which takes whole cache lines.
 * Those of bytes are whole vectors of bytes. */
static int64_t first_vector(const Convolution *job, int64_t tile) {
    int64_t all = ceil_div(job->pixels, LANES), each = job->sweep->out_bands.pixels / LANES;
    int64_t first = least(tile / job->band_tiles * each, all), vectors = least(each, all - first);
    int64_t i = tile % job->band_tiles;
    if (job->streams) return first + least(i * job->weights->row_vectors, vectors);
    if (job->weights->epilogue.input.is_byte)
        return first + i * ceil_div(vectors, 4) / job->band_tiles * 4;
    return first + i * vectors / job->band_tiles;
}

/* The far end of what the block after `channel`'s reads, in this tile or else in the next. */
static Forecast forecast(const Convolution *job, const Route *route, int64_t channel,
                         int64_t group_end, int64_t vectors, int64_t filters) {
    const Weights *w = job->weights;
    const Sweep *sweep = job->sweep;
    int64_t floats = sweep->batch * sweep->channels * sweep->y.size * sweep->x.size;
    const int64_t size = size_of(w->epilogue.input);
    floats *= 1 + sweep->x_siblings;
    if (route->step != 1 || floats < FORECAST_INPUT || !filters || w->patches.across)
        return (Forecast){0};
    int64_t next = channel + w->block_channels, start = route->highest - vectors * LANES;
    if (next >= group_end) next = group_end - w->group_channels, start = route->highest;
    int64_t channels = least(w->block_channels, group_end - next);
    const Doubled *doubled = job->doubled;
    if (doubled && (uint64_t)(next - doubled->first_channel) < (uint64_t)doubled->sweep.channels)
        return (Forecast){0};
    uintptr_t channel_bytes = sweep->channel_step * size;
    return (Forecast){(uintptr_t)job->x + next * channel_bytes + start * size,
                      channel_bytes, channels, ceil_div(channels, filters)};
}

INLINE int64_t filters_in(const Convolution *job, int64_t chunk) {
    const Weights *w = job->weights;
    return least(w->chunk_filters, w->group_filters - chunk % job->group_chunks * w->chunk_filters);
}

INLINE Tile tile_for(const Convolution *job, Bench *bench, int64_t chunk, int64_t first_pixel) {
    const Weights *w = job->weights;
    const Sweep *sweep = job->sweep;
    int64_t group = chunk / job->group_chunks;
    int64_t filter = group * w->group_filters + chunk % job->group_chunks * w->chunk_filters;
    Tile tile = {
        .panel = bench->panel,
        .sums = bench->sums,
        .row_vectors = w->row_vectors,
        .bias = (const float *)w->bias + filter,
        .residual_pitch = job->residual_pitch,
        .out_pitch = sweep->out_pitch,
        .activation = w->epilogue.activation,
        .adds_last = w->epilogue.adds_last,
        .streams = job->streams,
        .patch = w->patches.across ? &bench->patch : NULL,
        .queue = w->patches.across || !is_clamp(w->epilogue.activation) ? &bench->queue : NULL,
        .pixels = job->pixels - first_pixel,
    };
    const Bands bands = {sweep->out_bands.pixels, sweep->residual_gap};
    const Sink sink = sink_from(&job->sink, filter, sweep, first_pixel);
    if (sink.residual) {
        const int64_t last_filter = w->groups * w->group_filters - 1;
        const int64_t last = last_filter * job->residual_pitch + banded(bands, job->pixels - 1);
        tile.residual_end = element(job->sink.residual, last + 1, w->epilogue.residual);
    }
    if (needs_sink(&w->epilogue)) {
        bench->sink = sink;
        tile.sink = &bench->sink, tile.queue = &bench->queue;
    } else {
        tile.out = (float *)sink.out, tile.residual = (const float *)sink.residual;
    }
    return tile;
}

/* Of a block's panel, if its bytes are interleaved. */
INLINE int64_t word_rows(const Convolution *job) {
    return ceil_div(job->weights->block_channels * job->sweep->y.taps * job->sweep->x.taps, 4);
}

static void fill_block(const Convolution *job, Bench *bench, int64_t channel, int64_t end) {
    const Weights *w = job->weights;
    const Format format = w->epilogue.input;
    const int64_t step = format.is_byte ? w->row_vectors / 4 : job->panel_step;
    const int64_t first = job->doubled ? job->doubled->first_channel : end;
    const int64_t last = job->doubled ? first + job->doubled->sweep.channels : end;
    vec *panel = bench->panel;
    for (int64_t next; channel < end; panel += (next - channel) * step, channel = next) {
        next = least(end, channel < first ? first : channel < last ? last : end);
        if (channel >= first && channel < last)
            gather_doubled(&bench->doubled_route, job->doubled, channel - first, next - first, panel,
                           step, format);
        else if (format.is_byte)
            gather_bytes(&bench->route, job->sweep, job->x, format, channel, next, (bytes *)panel, step);
        else fill_panel(job->prologue, &bench->route, job->sweep, job->x, channel, next, panel, step);
    }
    if (w->in_runs) interleave_panel((bytes *)bench->panel, word_rows(job), step);
}

/* `task` counts those of all parts. */
static void convolve_chunk(const Convolution *job, Bench *bench, int64_t task, int64_t chunk,
                           int64_t first_pixel, int64_t vectors) {
    const Route *route = &bench->route;
    const Weights *w = job->weights;
    const Sweep *sweep = job->sweep;
    const int64_t group = chunk / job->group_chunks, part = task / job->part_tasks;
    const bool has_bytes = w->epilogue.input.is_byte;
    Tile tile = tile_for(job, bench, chunk, first_pixel);
    tile.heeded = job->partials ? 0 : OPENS | CLOSES;
    if (job->partials) {
        tile.sums = job->partials + task * w->chunk_filters * w->row_vectors;
        memset(tile.sums, 0, w->chunk_filters * w->row_vectors * sizeof(vec));
    }

    float *pixel = first_pixel + (vectors - 1) * LANES + 1 == job->pixels ? bench->pixel : NULL;
    int64_t taps = sweep->y.taps * sweep->x.taps;
    int64_t blocks = ceil_div(w->group_channels, w->block_channels);
    int64_t group_end = (group + 1) * w->group_channels;
    for (int64_t i = part * blocks / job->parts; i < (part + 1) * blocks / job->parts; i++) {
        int64_t channel = group * w->group_channels + i * w->block_channels;
        int64_t end = least(channel + w->block_channels, group_end);
        const BlockStart *block = w->starts ? w->starts + chunk * blocks + i : NULL;
        const bool is_read = !block || block[1].weight > block->weight;
        if (is_read && bench->in_panel != channel) {
            fill_block(job, bench, channel, end);
            bench->in_panel = channel;
        }
        int64_t filters = block ? block[1].segment - block->segment : filters_in(job, chunk);
        tile.forecast = forecast(job, route, channel, group_end, vectors, filters);
        const Segment *first = block ? w->segments + block->segment : NULL;
        const int flags = ((i == 0 ? OPENS : 0) | (i == blocks - 1 ? CLOSES : 0)) & tile.heeded;
        const float *values = w->values;
        const uint32_t *fours = w->values;
        if (block && has_bytes) {
            multiply_bytes(&tile, first, first + filters,
                           w->offsets + block->weight * (w->in_runs ? 1 : 4), fours + block->weight,
                           vectors, w->in_runs);
        } else if (block) {
            MULTIPLY_BY_WIDTH[vectors](&tile, first, first + filters, w->offsets + block->weight,
                                       values + block->weight);
        } else if (has_bytes && !PAIRS_SATURATE) {
            const int64_t before = (chunk * blocks + i) * w->chunk_filters, rows = word_rows(job);
            multiply_dense_bytes(&tile, fours + before * rows, filters, rows, flags, vectors,
                                 (quad *)pixel);
        } else {
            int64_t columns_before = (chunk * w->group_channels + i * w->block_channels) * taps;
            multiply_dense(&tile, values + columns_before * w->chunk_filters, filters,
                           (end - channel) * taps, flags, vectors, pixel);
        }
    }
    if (bench->queue.count) empty_queue(&tile, vectors);
}

/* Returns the tile's vectors. */
static int64_t route_tile(const Convolution *job, const Sweep *sweep, int64_t tile, Route *route,
                          Patch *patch) {
    const Weights *w = job->weights;
    const Format format = w->epilogue.input;
    if (w->patches.across) {
        plan_patch(patch, route, w->patches, sweep, tile, w->row_vectors);
        return patch->vectors;
    }
    const int64_t first = first_vector(job, tile), vectors = first_vector(job, tile + 1) - first;
    const int64_t tap_step = format.is_byte ? w->block_channels * w->row_vectors / 4 : w->row_vectors;
    if (vectors) plan_route(route, sweep, first * LANES, vectors, tap_step, format);
    return vectors;
}

static void convolve_tasks(const void *context, Worker *worker) {
    const Convolution *job = context;
    const Weights *w = job->weights;
    const Sweep *sweep = job->sweep, *doubled = job->doubled ? &job->doubled->sweep : NULL;
    const Format format = w->epilogue.input;
    const int lanes = sizeof(vec) / size_of(format);
    const int64_t own_pieces = most_pieces(sweep, job->panel_step, lanes);
    const int64_t pieces = own_pieces + (doubled ? most_pieces(doubled, job->panel_step, lanes) : 0);
    const int64_t panel_vectors =
        format.is_byte ? word_rows(job) * w->row_vectors : w->block_channels * job->panel_step;
    const int64_t sum_vectors = w->chunk_filters * w->row_vectors;
    const int64_t columns = w->starts ? 0 : w->block_channels * sweep->y.taps * sweep->x.taps;
    const int64_t pixel_vectors = ceil_div(columns * FILTERS_AT_ONCE, LANES);
    Bench bench;
    bench.queue.count = 0;
    /* One allocation, since each takes as long as a small task. */
    bench.panel = allocate((panel_vectors + sum_vectors + pixel_vectors + pieces) * sizeof(vec) +
                           pieces * sizeof(Piece));
    if (!bench.panel) return;
    bench.sums = bench.panel + panel_vectors, bench.pixel = (float *)(bench.sums + sum_vectors);
    bits *masks = (bits *)bench.pixel + pixel_vectors;
    bench.route = (Route){(Piece *)(masks + pieces), masks};
    bench.doubled_route = (Route){bench.route.pieces + own_pieces, masks + own_pieces};

    const int64_t chunks = w->groups * job->group_chunks;
    for (int64_t routed = -1, first = 0, vectors = 0, task; next_task(worker, &task);) {
        const int64_t tile = task % job->part_tasks / chunks;
        if (tile != routed) {
            if (doubled) vectors = route_tile(job, doubled, tile, &bench.doubled_route, &bench.patch);
            if (!doubled || doubled->channels < sweep->channels)
                vectors = route_tile(job, sweep, tile, &bench.route, &bench.patch);
            first = w->patches.across ? 0 : first_vector(job, tile);
            routed = tile, bench.in_panel = -1;
        }
        if (vectors) convolve_chunk(job, &bench, task, task % chunks, first * LANES, vectors);
    }
    finish_streaming();
    free(bench.panel);
}

INLINE vec added(vec a, vec b, bool are_integers) {
    if (are_integers) return (vec)((words)a + (words)b);
    return a + b;
}

static void add_parts(const void *context, Worker *worker) {
    const Convolution *job = context;
    const Weights *w = job->weights;
    const int64_t chunks = w->groups * job->group_chunks, size = w->chunk_filters * w->row_vectors;
    Bench bench;
    bench.queue.count = 0, bench.panel = bench.sums = NULL;
    for (int64_t task; next_task(worker, &task);) {
        const int64_t first = first_vector(job, task / chunks);
        const int64_t vectors = first_vector(job, task / chunks + 1) - first;
        Tile tile = tile_for(job, &bench, task % chunks, first * LANES);
        tile.queue = &bench.queue;
        for (int64_t f = 0; vectors && f < filters_in(job, task % chunks); f++) {
            const vec *partial = job->partials + task * size + f * w->row_vectors;
            vec sum[MOST_VECTORS];
            const bool has_bytes = w->epilogue.input.is_byte;
            for (int64_t v = 0; v < vectors; v++) sum[v] = (vec)splat_word(tile.starts[f]);
            for (int64_t p = 0; p < job->parts; p++, partial += job->part_tasks * size)
                for (int64_t v = 0; v < vectors; v++)
                    sum[v] = added(sum[v], partial[v], has_bytes);
            enqueue(&tile, f, sum, vectors);
        }
        if (bench.queue.count) empty_queue(&tile, vectors);
    }
    finish_streaming();
}

/* Each thread then reads the channels that it wrote itself. */
static bool convolve_in_parts(Convolution *job, int64_t threads) {
    const Weights *w = job->weights;
    const int64_t vectors = job->part_tasks * w->chunk_filters * w->row_vectors;
    job->parts = w->parts, job->partials = allocate(w->parts * vectors * sizeof(vec));
    bool is_done = job->partials &&
                   run_tasks(convolve_tasks, job, w->parts * job->part_tasks, threads, false) &&
                   run_tasks(add_parts, job, job->part_tasks, threads, false);
    free(job->partials);
    return is_done;
}

bool convolve_after(const Prologue *prologue, const Doubled *doubled, const Weights *weights,
                    const Sweep *sweep, const void *x, const void *residual, int64_t residual_pitch,
                    void *out, int64_t threads) {
    int64_t pixels = sweep->batch * sweep->y.out_size * sweep->x.out_size;
    int64_t band_tiles =
        ceil_div(least(pixels, sweep->out_bands.pixels), weights->row_vectors * LANES);
    const PatchShape patches = weights->patches;
    int64_t tiles = patches.across ? patch_count(patches, sweep, weights->row_vectors)
                                   : band_tiles * band_count(sweep->out_bands, pixels, threads);
    int64_t column_vectors = patches.across ? patches.phases * patches.lines * patches.across
                                            : sweep->y.taps * weights->row_vectors;
    if (weights->epilogue.input.is_byte) column_vectors /= 4;
    int64_t group_chunks = ceil_div(weights->group_filters, weights->chunk_filters);
    int64_t floats = pixels * weights->groups * weights->group_filters * (1 + sweep->out_siblings);
    bool streams = floats >= STREAMED_OUTPUT && !needs_sink(&weights->epilogue) &&
                   weights->row_vectors * sizeof(vec) % CACHE_LINE == 0 && !patches.across;
    int64_t tasks = tiles * weights->groups * group_chunks;
    const Sink sink = sink_for(&weights->epilogue, weights->epilogue.input.is_byte, out,
                               sweep->out_pitch, residual, residual_pitch);
    Convolution job = {prologue, doubled, weights, sweep, x, residual_pitch, sink, pixels,
                       band_tiles, group_chunks, sweep->x.taps * column_vectors, streams, 1, tasks};
    if (weights->parts > 1 && threads > 1 && tasks < 2 * threads)
        return convolve_in_parts(&job, threads);
    bool helps_late = sweep->out_bands.gap && weights->starts;
    return run_tasks(convolve_tasks, &job, tasks, threads, helps_late);
}

/* `out` and `residual` are channel-major; each channel of `out` is aligned, whole vectors. */
EXPORT bool convolve(const Weights *weights, const Sweep *sweep, const void *x,
                     const void *residual, int64_t residual_pitch, void *out, int64_t threads) {
    return convolve_after(NULL, NULL, weights, sweep, x, residual, residual_pitch, out, threads);
}
