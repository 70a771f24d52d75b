/* A depthwise convolution, as tasks: each one band of pixels by a few channels.
 *
 * Some rows of each channel are staged in L1, between zeros and with a phase for each column of the
 * stride. So the window needs no masks and no shuffles, whatever its geometry.
 */

#define STAGED_FLOATS 3072

/* Mirrors abi.py. */
typedef struct {
    const float *values, *bias;
    int64_t multiplier; /* filters for each channel */
    Epilogue epilogue;
} DepthwiseWeights;

typedef struct {
    const DepthwiseWeights *weights;
    const Sweep *sweep;
    const float *x, *residual;
    int64_t residual_pitch;
    float *out;
    int64_t pixels, band_pixels, filters, groups;
    int64_t margin, phase_step, copied; /* floats before a phase, between two, and of input in one */
    int64_t most_rows;                  /* of output, that are staged together */
    Slide slide;
} Depthwise;

/* Of one image: `rows` of output from `top`, of which pixels `first` to `end` are wanted. */
typedef struct {
    int64_t image, top, rows, first, end;
} Stretch;

INLINE void stage_vectors(float *to, int64_t to_step, const float *from, int64_t from_step,
                          int64_t count, int64_t width, int64_t phase_step, const int stride) {
    const int64_t last = (width - 1) / (stride * LANES) * LANES;
    bits masks[2];
    UNROLLED for (int p = 0; p < stride; p++)
        masks[p] = first_lanes((width - p + stride - 1) / stride - last);
    for (; count--; to += to_step, from += from_step) {
#define PHASE(at) (stride == 1 ? load(from + (at)) : load_phase(from + 2 * (at), p))
        for (int64_t i = 0; i < last; i += LANES)
            UNROLLED for (int p = 0; p < stride; p++) *(vec *)(to + p * phase_step + i) = PHASE(i);
        UNROLLED for (int p = 0; p < stride; p++)
            *(bits *)(to + p * phase_step + last) = masks[p] & (bits)PHASE(last);
#undef PHASE
    }
}

/* Consecutive rows that lie in one band. `room` is how far a load may reach from the first. */
INLINE void stage_rows(const Depthwise *job, float *to, const float *from, int64_t rows,
                       int64_t room) {
    const Axis *x = &job->sweep->x;
    const int64_t step = job->sweep->y.step, line_step = job->slide.line_step;
    int64_t whole = x->stride > 2 || (x->step != 1 && x->size > 1) ? 0 : rows;
    while (whole && (whole - 1) * step + job->copied * x->stride > room) whole--;
    if (x->stride == 1) stage_vectors(to, line_step, from, step, whole, x->size, 0, 1);
    else stage_vectors(to, line_step, from, step, whole, x->size, job->phase_step, 2);
    for (int64_t r = whole; r < rows; r++)
        for (int64_t p = 0; p < x->stride; p++)
            for (int64_t i = 0, column = p; column < x->size; i++, column += x->stride)
                to[r * line_step + p * job->phase_step + i] = from[r * step + column * x->step];
}

NOINLINE void stage(const Depthwise *job, Stretch stretch, int64_t filter, int64_t count,
                    float *staged, float *spare) {
    const Sweep *sweep = job->sweep;
    const Axis y = sweep->y;
    const int64_t line_step = job->slide.line_step, width = sweep->x.size;
    const int64_t top = input_position(&y, stretch.top, 0), multiplier = job->weights->multiplier;
    const int64_t bottom = input_position(&y, stretch.top + stretch.rows - 1, y.taps - 1) + 1;
    for (int64_t row = top, rows; row < bottom; row += rows) {
        float *to = staged + (row - top) * line_step;
        if (!is_inside(&y, row)) {
            rows = (row < 0 ? least(0, bottom) : bottom) - row;
            for (int64_t c = 0; c < count; c++, to += job->slide.staged_step)
                memset(to, 0, rows * line_step * sizeof(float));
            continue;
        }
        const int64_t at = stretch.image * sweep->image_step + row * y.step;
        const int64_t start = banded(sweep->bands, at);
        rows = unbroken(sweep->bands, at, (least(bottom, y.size) - row) * width) / width;
        for (int64_t f = filter; f < filter + count; f++, to += job->slide.staged_step) {
            const int64_t offset = (multiplier == 1 ? f : f / multiplier) * sweep->channel_step;
            const float *from = rows ? job->x + offset + start
                                     : read_pixels(job->x + offset, sweep->bands, at, width, spare);
            int64_t room = rows ? sweep->extent - offset - start : job->copied * sweep->x.stride;
            stage_rows(job, to + job->margin, from, most(rows, 1), room);
        }
        rows = most(rows, 1);
    }
}

INLINE void add_floats(float *to, const float *from, int64_t count) {
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) store(to + i, load(to + i) + load(from + i));
    for (; i < count; i++) to[i] += from[i];
}

/* Writes `count` pixels and no more, since those after may be another thread's. */
INLINE void write_clamped(float *to, const float *from, int64_t count, vec low, vec high) {
    if (count < LANES) {
        vec x = lowered(raised(load(from), low), high);
        memcpy(to, &x, count * sizeof(float));
        return;
    }
    const int64_t last = count - LANES;
    for (int64_t i = 0; i < last; i += LANES)
        store(to + i, lowered(raised(load(from + i), low), high));
    store(to + last, lowered(raised(load(from + last), low), high));
}

NOINLINE void finish_stretch(const Depthwise *job, Stretch stretch, int64_t filter, int64_t count,
                             float *sums) {
    const Sweep *sweep = job->sweep;
    const Epilogue epilogue = job->weights->epilogue;
    const Activation activation = epilogue.activation;
    const int64_t pixels = stretch.end - stretch.first, vectors = ceil_div(pixels, LANES);
    const bool adds_last = job->residual && epilogue.adds_last;
    const bool clamps = is_clamp(activation) && !adds_last;
    const Bounds bounds = bounds_of(clamps ? activation : (Activation){IDENTITY});
    const int64_t at = banded(sweep->out_bands, stretch.first);
    const int64_t residual_at =
        banded((Bands){sweep->out_bands.pixels, sweep->residual_gap}, stretch.first);
    sums += stretch.first - (stretch.image * sweep->y.out_size + stretch.top) * sweep->x.out_size;
    for (int64_t f = filter; f < filter + count; f++, sums += job->slide.sums_step) {
        const float *residual =
            job->residual ? job->residual + f * job->residual_pitch + residual_at : NULL;
        if (residual && !adds_last) add_floats(sums, residual, pixels);
        if (!clamps) activate((unaligned_vec *)sums, (unaligned_vec *)sums, vectors, activation);
        if (adds_last) add_floats(sums, residual, pixels);
        write_clamped(job->out + f * sweep->out_pitch + at, sums, pixels, bounds.low, bounds.high);
    }
}

/* The height of block that computes the fewest rows in vain. */
static int64_t block_rows(int64_t rows) {
    int64_t best = MOST_ROWS;
    for (int64_t n = MOST_ROWS - 1; n >= FEWEST_ROWS; n--)
        if (ceil_div(rows, n) * (n + 1) < ceil_div(rows, best) * (best + 1)) best = n;
    return best;
}

static void depthwise_tasks(const void *context, Worker *worker) {
    const Depthwise *job = context;
    const Sweep *sweep = job->sweep;
    const DepthwiseWeights *w = job->weights;
    const int64_t width = sweep->x.out_size, height = sweep->y.out_size, group = job->slide.channels;
    const int64_t staged_floats = group * job->slide.staged_step;
    const int64_t floats = staged_floats + group * job->slide.sums_step + job->slide.line_step;
    float *staged = allocate(floats * sizeof(float));
    if (!staged) return;
    memset(staged, 0, floats * sizeof(float));
    float *sums = staged + staged_floats, *spare = sums + group * job->slide.sums_step;

    Slide slide = job->slide;
    for (int64_t task; next_task(worker, &task);) {
        const int64_t band = task / job->groups, filter = task % job->groups * group;
        const int64_t end = least((band + 1) * job->band_pixels, job->pixels);
        slide.channels = least(group, job->filters - filter);
        for (int64_t first = band * job->band_pixels; first < end;) {
            const int64_t row = first / width, top = row % height;
            const int64_t left = least(ceil_div(end, width) - row, height - top);
            const int64_t rows = least(left, job->most_rows);
            Stretch stretch = {row / height, top, rows, first, least(end, (row + rows) * width)};
            const int64_t block = height > 1 ? block_rows(rows) : MOST_ROWS;
            if (height > 1) slide.blocks = ceil_div(rows, block);
            stage(job, stretch, filter, slide.channels, staged, spare);
            slider_for(&sweep->y, block, height > 1)(&slide, staged,
                                                     w->values + filter * slide.height * slide.width,
                                                     w->bias + filter, sums);
            finish_stretch(job, stretch, filter, slide.channels, sums);
            first = stretch.end;
        }
    }
    free(staged);
}

/* Sizes the staged lines, and says where each column of the window reads in them. */
static void plan_slide(Depthwise *job, int64_t *columns, int64_t tasks_in_band) {
    const Axis y = job->sweep->y, x = job->sweep->x;
    Slide *slide = &job->slide;
    const bool is_line = y.out_size == 1; /* then a block's rows are vectors side by side */
    const int64_t unit = is_line ? MOST_ROWS * LANES : LANES;
    const int64_t computed = ceil_div(x.out_size, unit) * unit;
    const int64_t before = ceil_div(x.padding, x.stride);
    const int64_t after = most(0, input_position(&x, 0, x.taps - 1)) / x.stride;
    job->margin = whole_vectors(before);
    job->copied = whole_vectors(ceil_div(x.size, x.stride));
    /* The zeros after one phase are those before the next. */
    job->phase_step = most(job->copied + job->margin, whole_vectors(computed + after));
    for (int64_t s = 0; s < x.taps; s++) {
        int64_t column = input_position(&x, before, s);
        columns[s] = column % x.stride * job->phase_step + job->margin + column / x.stride - before;
    }
    const int64_t line_step = x.stride * job->phase_step;
    const int64_t band_rows = least(y.out_size, ceil_div(job->band_pixels, x.out_size) + 1);
    const int64_t unit_rows = band_rows % 7 ? MOST_ROWS : 7;
    const int64_t that_fit = STAGED_FLOATS / (line_step * y.stride) / unit_rows * unit_rows;
    job->most_rows = least(band_rows, most(that_fit, unit_rows));
    const int64_t rows = is_line ? 1 : job->most_rows + MOST_ROWS - 1; /* with those in vain */
    const int64_t lines = (rows - 1) * y.stride + (y.taps - 1) * y.dilation + 1;
    *slide = (Slide){
        .columns = columns,
        .height = y.taps,
        .width = x.taps,
        .line_step = line_step,
        .tap_step = y.dilation * line_step,
        .row_step = is_line ? LANES : y.stride * line_step,
        .out_step = is_line ? LANES : x.out_size,
        .across = is_line ? 1 : computed / LANES,
        .blocks = computed / unit,
        .staged_step = lines * line_step + job->margin,
        .sums_step = whole_vectors((rows - 1) * x.out_size + computed) + LANES,
    };
    slide->channels = most(1, least(STAGED_FLOATS / slide->staged_step,
                                    ceil_div(job->filters, tasks_in_band)));
}

/* `out` and `residual` are channel-major. */
EXPORT bool depthwise(const DepthwiseWeights *weights, const Sweep *sweep, const float *x,
                      const float *residual, int64_t residual_pitch, float *out, int64_t threads) {
    Depthwise job = {weights, sweep, x, residual, residual_pitch, out};
    job.pixels = sweep->batch * sweep->y.out_size * sweep->x.out_size;
    job.filters = sweep->channels * weights->multiplier;
    /* A row that two bands share is computed twice. */
    bool has_bands = sweep->out_bands.gap || sweep->residual_gap ||
                     sweep->out_bands.pixels >= FEWEST_ROWS * sweep->x.out_size;
    job.band_pixels = has_bands ? sweep->out_bands.pixels : job.pixels;
    int64_t bands = has_bands ? band_count(sweep->out_bands, job.pixels, threads) : 1;
    int64_t columns[sweep->x.taps];
    plan_slide(&job, columns, ceil_div(threads, bands));
    job.groups = ceil_div(job.filters, job.slide.channels);
    return run_tasks(depthwise_tasks, &job, bands * job.groups, threads, sweep->out_bands.gap);
}
