/* Max-pooling: as a depthwise layer for planes, and along the channels for NHWC tensors. */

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
EXPORT bool max_pool_planes(const Sweep *sweep, const void *x, void *out, int64_t threads,
                            Format format) {
    const DepthwiseWeights none = {.multiplier = 1, .epilogue = {.input = format, .output = format}};
    if (sweep->out_image_step == sweep->y.out_size * sweep->x.out_size)
        return depthwise(&none, sweep, x, NULL, 0, out, threads);
    for (int64_t i = 0; i < sweep->batch; i++) {
        Sweep image = *sweep;
        image.batch = 1, image.extent -= i * sweep->image_step;
        if (!depthwise(&none, &image, element(x, i * sweep->image_step, format), NULL, 0,
                       element(out, i * sweep->out_image_step, format), threads))
            return false;
    }
    return true;
}

/* Needs contiguous channels of floats, and writes NHWC. */
EXPORT bool max_pool_pixels(const Sweep *sweep, const float *x, float *out, int64_t threads) {
    Pooling job = {sweep, x, out};
    return run_tasks(pool_pixels, &job, sweep->batch * sweep->y.out_size, threads, false);
}
