/* A depthwise convolution or a max-pool, in floats.
 *
 * Some rows of each channel are staged in L1, within padding and with a phase for each column of
 * the stride. So the window needs no masks and no shuffles, whatever its geometry.
 * Bytes become floats there, which hold the sums of up to 512 taps exactly.
 */

#define STAGED_FLOATS 3072

typedef struct {
    const Depthwise *job;
    int64_t margin, phase_step, copied; /* floats before a phase, between two, and of input in one */
    float padding;
    Slide slide;
} Lines;

INLINE vec read_phase(const void *from, const int stride, const bool is_odd, Format format) {
    if (!format.is_byte) return stride == 1 ? load(from) : load_phase(from, is_odd);
    return steps_of(stride == 1 ? widened(from) : widened_phase(from, is_odd), format);
}

INLINE void stage_vectors(float *to, int64_t to_step, const void *from, int64_t from_step,
                          int64_t count, int64_t width, int64_t phase_step, float padding,
                          const int stride, Format format) {
    const int64_t last = (width - 1) / (stride * LANES) * LANES;
    bits masks[2], rest[2];
    UNROLLED for (int p = 0; p < stride; p++) {
        masks[p] = first_lanes((width - p + stride - 1) / stride - last);
        rest[p] = ~masks[p] & (bits)splat(padding);
    }
    for (; count--; to += to_step, from = element(from, from_step, format)) {
#define PHASE(at) read_phase(element(from, stride * (at), format), stride, p, format)
        for (int64_t i = 0; i < last; i += LANES)
            UNROLLED for (int p = 0; p < stride; p++) *(vec *)(to + p * phase_step + i) = PHASE(i);
        UNROLLED for (int p = 0; p < stride; p++)
            *(bits *)(to + p * phase_step + last) = (masks[p] & (bits)PHASE(last)) | rest[p];
#undef PHASE
    }
}

/* Consecutive rows that lie in one band. `room` is how far a load may reach from the first. */
INLINE void stage_rows(const Lines *lines, float *to, const void *from, int64_t rows,
                       int64_t room, Format format) {
    const Axis *x = &lines->job->sweep->x;
    const int64_t step = lines->job->sweep->y.step, line_step = lines->slide.line_step;
    int64_t whole = x->stride > 2 || (x->step != 1 && x->size > 1) ? 0 : rows;
    while (whole && (whole - 1) * step + lines->copied * x->stride > room) whole--;
    const float padding = lines->padding;
    if (x->stride == 1) stage_vectors(to, line_step, from, step, whole, x->size, 0, padding, 1, format);
    else stage_vectors(to, line_step, from, step, whole, x->size, lines->phase_step, padding, 2, format);
    for (int64_t r = whole; r < rows; r++)
        for (int64_t p = 0; p < x->stride; p++)
            for (int64_t i = 0, column = p; column < x->size; i++, column += x->stride)
                to[r * line_step + p * lines->phase_step + i] =
                    steps_at(from, r * step + column * x->step, format);
}

INLINE void fill(float *to, int64_t floats, float value) {
    for (int64_t i = 0; i < floats; i += LANES) store(to + i, splat(value));
}

INLINE void stage_as(const Lines *lines, Stretch stretch, float *staged, float *spare, Format format) {
    const Depthwise *job = lines->job;
    const Sweep *sweep = job->sweep;
    const Axis y = sweep->y;
    const int64_t line_step = lines->slide.line_step, width = sweep->x.size;
    const int64_t top = input_position(&y, stretch.top, 0), multiplier = job->weights->multiplier;
    const int64_t bottom = bottom_of(&y, stretch);
    for (int64_t row = top, rows; row < bottom; row += rows) {
        float *to = staged + (row - top) * line_step;
        if (!is_inside(&y, row)) {
            rows = (row < 0 ? least(0, bottom) : bottom) - row;
            for (int64_t c = 0; !stretch.is_padded && c < lines->slide.channels; c++)
                fill(to + c * lines->slide.staged_step, rows * line_step, lines->padding);
            continue;
        }
        const int64_t at = stretch.image * sweep->image_step + row * y.step;
        const int64_t start = banded(sweep->bands, at);
        rows = unbroken(sweep->bands, at, (least(bottom, y.size) - row) * width) / width;
        const int64_t end = stretch.filter + stretch.count;
        for (int64_t f = stretch.filter; f < end; f++, to += lines->slide.staged_step) {
            const int64_t offset = (multiplier == 1 ? f : f / multiplier) * sweep->channel_step;
            const void *channel = element(job->x, offset, format);
            const void *from = rows ? element(channel, start, format)
                                    : read_pixels(channel, sweep->bands, at, width, spare, format);
            int64_t room = rows ? sweep->extent - offset - start : lines->copied * sweep->x.stride;
            stage_rows(lines, to + lines->margin, from, most(rows, 1), room, format);
        }
        rows = most(rows, 1);
    }
}

NOINLINE void stage(const Lines *lines, Stretch stretch, float *staged, float *spare) {
    const Format format = lines->job->weights->epilogue.input;
    if (format.is_byte) stage_as(lines, stretch, staged, spare, format);
    else stage_as(lines, stretch, staged, spare, FLOATS);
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

/* Whether that many floats may be written from the stretch's start. */
INLINE bool may_reach(const Depthwise *job, Stretch stretch, int64_t floats) {
    const int64_t whole = whole_vectors(job->pixels);
    const Sweep *sweep = job->sweep;
    const bool has_room = !sweep->out_siblings && (sweep->out_bands.gap || sweep->out_pitch >= whole);
    return stretch.first + floats <= (stretch.end == job->pixels && has_room ? whole : stretch.end);
}

NOINLINE void finish_stretch(const Depthwise *job, Stretch stretch, float *sums, int64_t sums_step) {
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
    sums += skipped(sweep, stretch);
    if (needs_sink(&epilogue)) {
        const Sink sink = sink_from(&job->sink, stretch.filter, sweep, stretch.first);
        return finish_rows(&sink, (Rows){sums, sums_step, stretch.count, pixels});
    }
    for (int64_t f = stretch.filter; f < stretch.filter + stretch.count; f++, sums += sums_step) {
        const float *residual =
            job->residual ? job->residual + f * job->residual_pitch + residual_at : NULL;
        if (residual && !adds_last) add_floats(sums, residual, pixels);
        float *out = job->out + f * sweep->out_pitch + at;
        if (!clamps && !adds_last && may_reach(job, stretch, vectors * LANES)) {
            activate((unaligned_vec *)out, (unaligned_vec *)sums, vectors, activation);
            continue;
        }
        if (!clamps) activate((unaligned_vec *)sums, (unaligned_vec *)sums, vectors, activation);
        if (adds_last) add_floats(sums, residual, pixels);
        write_clamped(out, sums, pixels, bounds.low, bounds.high);
    }
}

/* The height of block that computes the fewest rows in vain. */
INLINE int64_t block_rows(int64_t rows) {
    int64_t best = MOST_ROWS, lowest = INT64_MAX;
    UNROLLED for (int n = MOST_ROWS; n >= FEWEST_ROWS; n--)
        if (ceil_div(rows, n) * (n + 1) < lowest) best = n, lowest = ceil_div(rows, n) * (n + 1);
    return best;
}

/* Straight into the output where a clamp is all that is left to do, and else by way of `sums`. */
INLINE void slide_stretch(const Lines *lines, Stretch stretch, const float *staged, float *sums) {
    const Depthwise *job = lines->job;
    const Sweep *sweep = job->sweep;
    const DepthwiseWeights *w = job->weights;
    const int64_t width = sweep->x.out_size, pixels = stretch.rows * width, filter = stretch.filter;
    const bool is_upright = sweep->y.out_size > 1;
    const int64_t block = is_upright ? block_rows(stretch.rows) : MOST_ROWS;
    const bool is_direct = is_upright && !job->residual && is_clamp(w->epilogue.activation) &&
                           !needs_sink(&w->epilogue) &&
                           stretch.rows >= block && stretch.end - stretch.first == pixels &&
                           may_reach(job, stretch, pixels + most(0, LANES - width));
    Slide slide = lines->slide;
    slide.channels = stretch.count;
    if (is_upright) slide.blocks = ceil_div(stretch.rows, block);
    if (is_direct) {
        slide.last_column = most(0, width - LANES), slide.last_row = stretch.rows - block;
        slide.sums_step = sweep->out_pitch, slide.bounds = bounds_of(w->epilogue.activation);
        sums = job->out + filter * sweep->out_pitch + banded(sweep->out_bands, stretch.first);
    }
    if (w->values) {
        const float *weights = w->values + filter * slide.height * slide.width;
        const float *bias = w->epilogue.input.is_byte ? NULL : (const float *)w->bias + filter;
        slider_for(&sweep->y, block, is_upright)(&slide, staged, weights, bias, sums);
    } else {
        slider_of_kind(LARGEST_OF_ANY, block)(&slide, staged, NULL, NULL, sums);
    }
    if (!is_direct) finish_stretch(job, stretch, sums, slide.sums_step);
}

static void lines_tasks(const void *context, Worker *worker) {
    const Lines *lines = context;
    const Slide *slide = &lines->slide;
    const int64_t staged_floats = slide->channels * slide->staged_step;
    const int64_t floats = staged_floats + slide->channels * slide->sums_step + slide->line_step;
    float *staged = allocate(floats * sizeof(float));
    if (!staged) return;
    fill(staged, floats, lines->padding);
    float *sums = staged + staged_floats, *spare = sums + slide->channels * slide->sums_step;
    for (Stretch stretch = {0}; next_stretch(lines->job, worker, &stretch);) {
        stage(lines, stretch, staged, spare);
        slide_stretch(lines, stretch, staged, sums);
    }
    free(staged);
}

/* Sizes the staged lines, and says where each column of the window reads in them. */
static bool depthwise_in_floats(Depthwise *job, int64_t bands, int64_t threads) {
    const Axis y = job->sweep->y, x = job->sweep->x;
    Lines lines = {job, .padding = job->weights->values ? 0 : -__builtin_inff()};
    int64_t columns[x.taps];
    const bool is_line = y.out_size == 1; /* then a block's rows are vectors side by side */
    const int64_t unit = is_line ? MOST_ROWS * LANES : LANES;
    const int64_t computed = ceil_div(x.out_size, unit) * unit;
    const int64_t before = ceil_div(x.padding, x.stride);
    const int64_t after = most(0, input_position(&x, 0, x.taps - 1)) / x.stride;
    lines.margin = whole_vectors(before);
    lines.copied = whole_vectors(ceil_div(x.size, x.stride));
    /* The padding after one phase is that before the next. */
    lines.phase_step = most(lines.copied + lines.margin, whole_vectors(computed + after));
    for (int64_t s = 0; s < x.taps; s++) {
        int64_t column = input_position(&x, before, s);
        columns[s] = column % x.stride * lines.phase_step + lines.margin + column / x.stride - before;
    }
    const int64_t line_step = x.stride * lines.phase_step;
    const int64_t unit_rows = band_rows(job) % 7 ? MOST_ROWS : 7;
    const int64_t that_fit = STAGED_FLOATS / (line_step * y.stride) / unit_rows * unit_rows;
    job->most_rows = least(band_rows(job), most(that_fit, unit_rows));
    int64_t rows = 1; /* with those in vain */
    for (int64_t n = most(1, job->most_rows - MOST_ROWS); !is_line && n <= job->most_rows; n++)
        rows = most(rows, ceil_div(n, block_rows(n)) * block_rows(n));
    const int64_t staged_rows = (rows - 1) * y.stride + (y.taps - 1) * y.dilation + 1;
    lines.slide = (Slide){
        .columns = columns,
        .height = y.taps,
        .width = x.taps,
        .line_step = line_step,
        .tap_step = y.dilation * line_step,
        .row_step = is_line ? LANES : y.stride * line_step,
        .out_step = is_line ? LANES : x.out_size,
        .across = is_line ? 1 : computed / LANES,
        .blocks = computed / unit,
        .last_column = INT64_MAX,
        .last_row = INT64_MAX,
        .staged_step = staged_rows * line_step + lines.margin,
        .sums_step = whole_vectors((rows - 1) * x.out_size + computed) + LANES,
        .bounds = bounds_of((Activation){IDENTITY}),
    };
    job->most_filters = most(1, least(job->most_filters, STAGED_FLOATS / lines.slide.staged_step));
    lines.slide.channels = job->most_filters;
    return run_tasks(lines_tasks, &lines, bands * filter_groups(job), threads, job->sweep->out_bands.gap);
}
