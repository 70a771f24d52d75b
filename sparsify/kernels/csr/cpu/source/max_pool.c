/* Max-pooling, along rows for channel-major tensors and along channels for NHWC ones. */

#define BAND_ROWS 16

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

/* A task is one plane. Bands of it are pooled downwards into padded lines, then across. */
static void pool_planes(const void *context, Worker *worker) {
    const Pooling *job = context;
    const Sweep *sweep = job->sweep;
    const Axis y = sweep->y, x = sweep->x;
    int64_t reach = most(x.out_size, LANES) * x.stride + x.taps * x.dilation;
    int64_t pitch = most(reach, x.padding + x.size), task;
    float *lines = allocate(BAND_ROWS * pitch * sizeof(float));
    const float **sources = allocate(y.taps * sizeof *sources);
    for (int64_t i = 0; lines && i < BAND_ROWS * pitch; i++) lines[i] = -__builtin_inff();

    while (lines && sources && next_task(worker, &task)) {
        int64_t channel = task / sweep->batch, image = task % sweep->batch;
        const float *plane = job->x + channel * sweep->channel_step + image * sweep->image_step;
        float *out = job->out + channel * sweep->out_pitch + image * sweep->out_image_step;
        for (int64_t top = 0; top < y.out_size; top += BAND_ROWS) {
            int64_t rows = least(BAND_ROWS, y.out_size - top);
            for (int64_t row = 0; row < rows; row++) {
                int64_t count = 0;
                for (int64_t r = 0; r < y.taps; r++) {
                    int64_t source = input_position(&y, top + row, r);
                    if (is_inside(&y, source)) sources[count++] = plane + source * y.step;
                }
                largest_of(lines + row * pitch + x.padding, sources, count, x.size);
            }
            for (int64_t row = 0; row < rows; row++, out += x.out_size) {
                if (x.stride == 2) pool_across(out, lines + row * pitch, x, 2);
                else pool_across(out, lines + row * pitch, x, x.stride);
            }
        }
    }
    free(lines), free(sources);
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
    return run_tasks(pool_planes, &job, sweep->channels * sweep->batch, threads);
}

/* Needs contiguous channels, and writes NHWC. */
EXPORT bool max_pool_pixels(const Sweep *sweep, const float *x, float *out, int64_t threads) {
    Pooling job = {sweep, x, out};
    return run_tasks(pool_pixels, &job, sweep->batch * sweep->y.out_size, threads);
}
