/* A depthwise convolution or a max-pool, as tasks: each one band of pixels by a few channels. */

/* Mirrors abi.py. */
typedef struct {
    const float *values; /* NULL for a max-pool */
    const void *bias;    /* floats; with 8 bits, where each filter's sums of `fours` start */
    const uint32_t *fours;
    int64_t multiplier; /* filters for each channel */
    Epilogue epilogue;
} DepthwiseWeights;

typedef struct {
    const DepthwiseWeights *weights;
    const Sweep *sweep;
    const void *x;
    const float *residual; /* or bytes, like `out`, where a sink finishes the sums */
    int64_t residual_pitch;
    float *out;
    Sink sink;
    int64_t pixels, band_pixels, filters;
    int64_t most_rows, most_filters; /* of output, that are staged together */
} Depthwise;

/* `count` filters in one image: `rows` of output from `top`, of which pixels `first` to `end` are
 * wanted. `is_padded` if the rows outside the image are still there from the last stretch. */
typedef struct {
    int64_t filter, count, image, top, rows, first, end, task_end;
    bool is_padded;
} Stretch;

INLINE int64_t filter_groups(const Depthwise *job) { return ceil_div(job->filters, job->most_filters); }

/* That a band may touch in one image. */
INLINE int64_t band_rows(const Depthwise *job) {
    return least(job->sweep->y.out_size, ceil_div(job->band_pixels, job->sweep->x.out_size) + 1);
}

/* Moves on from `stretch`, which is all zeros at first. */
static bool next_stretch(const Depthwise *job, Worker *worker, Stretch *stretch) {
    const Sweep *sweep = job->sweep;
    const int64_t width = sweep->x.out_size, height = sweep->y.out_size, groups = filter_groups(job);
    int64_t first = stretch->end, end = stretch->task_end, filter = stretch->filter;
    for (int64_t task; first >= end;) {
        if (!next_task(worker, &task)) return false;
        filter = task % groups * job->most_filters;
        first = most(task / groups * job->band_pixels, sweep->leading);
        end = least((task / groups + 1) * job->band_pixels, job->pixels - sweep->trailing);
    }
    const int64_t row = first / width, top = row % height;
    const int64_t rows = least(least(ceil_div(end, width) - row, height - top), job->most_rows);
    *stretch = (Stretch){filter, least(job->most_filters, job->filters - filter), row / height, top,
                         rows, first, least(end, (row + rows) * width), end,
                         stretch->top == top && stretch->rows == rows};
    return true;
}

/* Just past the last row of input that it reads. */
INLINE int64_t bottom_of(const Axis *y, Stretch stretch) {
    return input_position(y, stretch.top + stretch.rows - 1, y->taps - 1) + 1;
}

/* The pixels of its first row that are not wanted. */
INLINE int64_t skipped(const Sweep *sweep, Stretch stretch) {
    return stretch.first - (stretch.image * sweep->y.out_size + stretch.top) * sweep->x.out_size;
}
