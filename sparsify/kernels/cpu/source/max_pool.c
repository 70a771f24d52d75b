/* Max-pooling, along rows for channel-major tensors and along channels for NHWC ones. */

#define ROWS_AT_ONCE 16

typedef struct {
    const Sweep *sweep;
    const float *x;
    float *out;
} Pooling;

/* out[i] = the largest of sources[...][i], or -inf if there are none. */
INLINE void largest_of(float *out, const float *const *sources, int64_t count, int64_t length) {
    if (length < LANES) {
        for (int64_t i = 0; i < length; i++) {
            vec best = splat(-__builtin_inff());
            for (int64_t s = 0; s < count; s++) best = larger(best, splat(sources[s][i]));
            out[i] = best[0];
        }
        return;
    }
    for (int64_t next = 0; next < length; next += LANES) {
        int64_t i = least(next, length - LANES); /* the last vector overlaps the one before */
        vec best = count ? load(sources[0] + i) : splat(-__builtin_inff());
        for (int64_t s = 1; s < count; s++) best = larger(best, load(sources[s] + i));
        store(out + i, best);
    }
}

INLINE vec load_strided(const float *from, int64_t stride) {
    if (stride == 1) return load(from);
    if (stride == 2) return load_even(from);
    vec x = {0};
    for (int lane = 0; lane < LANES; lane++) x[lane] = from[lane * stride];
    return x;
}

INLINE void pool_across(float *out, const float *line, const Axis x, const int64_t stride) {
    for (int64_t next = 0; next < x.out_size; next += LANES) {
        int64_t i = most(0, least(next, x.out_size - LANES));
        vec best = load_strided(line + i * stride, stride);
        for (int64_t s = 1; s < x.taps; s++)
            best = larger(best, load_strided(line + i * stride + s * x.dilation, stride));
        if (x.out_size >= LANES) store(out + i, best);
        else memcpy(out, &best, x.out_size * sizeof(float));
    }
}

typedef struct {
    float *lines; /* padded with -inf, `pitch` apart */
    int64_t pitch;
    const float **sources;
    float *spare; /* for rows that cross into another band: one for each tap, or one of output */
} Workspace;

/* Pools some rows of one image downwards into padded lines, then across. */
INLINE void pool_rows(const Pooling *job, Workspace space, int64_t channel, int64_t image,
                      int64_t top, int64_t rows) {
    const Sweep *sweep = job->sweep;
    const Axis y = sweep->y, x = sweep->x;
    const float *in = job->x + channel * sweep->channel_step;
    for (int64_t row = 0; row < rows; row++) {
        int64_t count = 0;
        for (int64_t r = 0; r < y.taps; r++) {
            int64_t source = input_position(&y, top + row, r);
            if (!is_inside(&y, source)) continue;
            int64_t at = image * sweep->image_step + source * y.step;
            space.sources[count++] =
                read_pixels(in, sweep->bands, at, x.size, space.spare + r * x.size);
        }
        largest_of(space.lines + row * space.pitch + x.padding, space.sources, count, x.size);
    }
    float *out = job->out + channel * sweep->out_pitch;
    for (int64_t row = 0; row < rows; row++) {
        int64_t at = image * sweep->out_image_step + (top + row) * x.out_size;
        bool crosses = unbroken(sweep->out_bands, at, x.out_size) < x.out_size;
        float *to = crosses ? space.spare : out + banded(sweep->out_bands, at);
        if (x.stride == 2) pool_across(to, space.lines + row * space.pitch, x, 2);
        else pool_across(to, space.lines + row * space.pitch, x, x.stride);
        if (crosses) write_pixels(out, sweep->out_bands, at, x.out_size, to);
    }
}

/* A task is the output rows of one channel that start in one band. */
static void pool_planes(const void *context, Worker *worker) {
    const Pooling *job = context;
    const Sweep *sweep = job->sweep;
    const Axis y = sweep->y, x = sweep->x;
    int64_t reach = most(x.out_size, LANES) * x.stride + x.taps * x.dilation;
    int64_t pitch = most(reach, x.padding + x.size), task;
    Workspace space = {.lines = allocate(ROWS_AT_ONCE * pitch * sizeof(float)),
                       .pitch = pitch,
                       .sources = allocate(y.taps * sizeof(float *)),
                       .spare = allocate(y.taps * pitch * sizeof(float))};
    for (int64_t i = 0; space.lines && i < ROWS_AT_ONCE * pitch; i++)
        space.lines[i] = -__builtin_inff();

    while (space.lines && space.sources && space.spare && next_task(worker, &task)) {
        int64_t first = task / sweep->channels * sweep->out_bands.pixels;
        int64_t end = least(ceil_div(first + sweep->out_bands.pixels, x.out_size),
                            sweep->batch * y.out_size);
        for (int64_t row = ceil_div(first, x.out_size), rows; row < end; row += rows) {
            int64_t top = row % y.out_size;
            rows = least(ROWS_AT_ONCE, least(end - row, y.out_size - top));
            pool_rows(job, space, task % sweep->channels, row / y.out_size, top, rows);
        }
    }
    free(space.lines), free(space.sources), free(space.spare);
}

/* A task is one output row of one image. */
static void pool_pixels(const void *context, Worker *worker) {
    const Pooling *job = context;
    const Sweep *sweep = job->sweep;
    const Axis y = sweep->y, x = sweep->x;
    const float **sources = allocate(y.taps * x.taps * sizeof *sources);
    for (int64_t task; sources && next_task(worker, &task);) {
        const float *image = job->x + task / y.out_size * sweep->image_step;
        float *out = job->out + task * x.out_size * sweep->channels;
        int64_t out_row = task % y.out_size;
        for (int64_t i = 0; i < x.out_size; i++, out += sweep->channels) {
            int64_t count = 0;
            for (int64_t r = 0; r < y.taps; r++)
                for (int64_t s = 0; s < x.taps; s++) {
                    int64_t row = input_position(&y, out_row, r), column = input_position(&x, i, s);
                    if (is_inside(&y, row) && is_inside(&x, column))
                        sources[count++] = image + row * y.step + column * x.step;
                }
            largest_of(out, sources, count, sweep->channels);
        }
    }
    free(sources);
}

/* Needs contiguous rows, and writes contiguous planes. */
EXPORT bool max_pool_planes(const Sweep *sweep, const float *x, float *out, int64_t threads) {
    Pooling job = {sweep, x, out};
    int64_t pixels = sweep->batch * sweep->y.out_size * sweep->x.out_size;
    int64_t bands = band_count(sweep->out_bands, pixels, threads);
    return run_tasks(pool_planes, &job, bands * sweep->channels, threads, sweep->out_bands.gap);
}

/* Needs contiguous channels, and writes NHWC. */
EXPORT bool max_pool_pixels(const Sweep *sweep, const float *x, float *out, int64_t threads) {
    Pooling job = {sweep, x, out};
    return run_tasks(pool_pixels, &job, sweep->batch * sweep->y.out_size, threads, false);
}
