/* A depthwise convolution or a max-pool from bytes to bytes.
 *
 * Some rows of each channel are staged in L1 as one run of lines, with padding between them and a
 * plane for each row of the vertical stride. A tap then lies at one distance from every pixel, so
 * vectors run on from row to row, and are full however narrow the image is. A word is up to four
 * neighbouring taps, read where they lie.
 */

#define STAGED_BYTES 6144

typedef struct {
    const Depthwise *job;
    int64_t line_step, plane_step, staged_step; /* bytes; the last is between channels */
    int64_t grid_width, grid_step; /* results in a line and of a channel, with those in vain */
    const int64_t *reads;          /* where each word of a filter starts, or each tap of a pool */
    int64_t read_count;
    uint8_t flip, padding;
} Grid;

/* Rows of several channels. */
typedef struct {
    uint8_t *start;
    int64_t row_step, channel_step;
} Box;

/* Each row is copied in pieces that may overlap, so that nothing beside it is touched. */
NOINLINE void copy_box(Box to, Box from, int64_t channels, int64_t rows, int64_t width, uint8_t flip) {
    const uint64_t flips = flip * (UINT64_MAX / 255);
#define IN_PIECES(type, attribute, element)                                                      \
    if (width >= (int64_t)sizeof(type attribute)) {                                              \
        typedef type attribute Whole;                                                            \
        typedef Whole __attribute__((aligned(1), may_alias)) Piece;                              \
        const int64_t size = sizeof(Piece), last = width - size;                                 \
        for (; channels--; to.start += to.channel_step, from.start += from.channel_step) {       \
            uint8_t *row = to.start, *source = from.start;                                       \
            for (int64_t r = rows; r--; row += to.row_step, source += from.row_step) {           \
                *(Piece *)row = *(Piece *)source ^ (element)flips;                               \
                for (int64_t i = size; size == BYTE_LANES && i < last; i += size)                \
                    *(Piece *)(row + i) = *(Piece *)(source + i) ^ (element)flips;               \
                *(Piece *)(row + last) = *(Piece *)(source + last) ^ (element)flips;             \
            }                                                                                    \
        }                                                                                        \
        return;                                                                                  \
    }
#define VECTOR(size) IN_PIECES(uint64_t, __attribute__((vector_size(size))), uint64_t)
#define SCALAR(type) IN_PIECES(type, , type)
#if BYTE_LANES == 64
    VECTOR(64)
#endif
#if BYTE_LANES >= 32
    VECTOR(32)
#endif
    VECTOR(16) SCALAR(uint64_t) SCALAR(uint32_t) SCALAR(uint16_t) SCALAR(uint8_t)
#undef SCALAR
#undef VECTOR
#undef IN_PIECES
}

/* `blank` is a row of padding. */
static void stage_plane(const Grid *grid, Stretch stretch, int64_t row, Box to, uint8_t *blank) {
    const Sweep *sweep = grid->job->sweep;
    const Axis y = sweep->y;
    const int64_t width = sweep->x.size, step = y.stride * y.step;
    const int64_t bottom = bottom_of(&y, stretch);
    uint8_t *channel = (uint8_t *)grid->job->x + stretch.filter * sweep->channel_step;
    for (int64_t rows; row < bottom; row += rows * y.stride, to.start += rows * to.row_step) {
        const int64_t end = row < 0 ? least(0, bottom) : row < y.size ? least(y.size, bottom) : bottom;
        rows = ceil_div(end - row, y.stride);
        if (!is_inside(&y, row)) {
            if (!stretch.is_padded) copy_box(to, (Box){blank}, grid->job->most_filters, rows, width, 0);
            continue;
        }
        const int64_t at = stretch.image * sweep->image_step + row * y.step;
        const int64_t span = (rows - 1) * step + width, near = unbroken(sweep->bands, at, span);
        if (near < span) rows = near < width ? 1 : (near - width) / step + 1;
        for (int64_t done = 0, length; done < width; done += length) {
            length = unbroken(sweep->bands, at + done, width - done);
            const Box from = {channel + banded(sweep->bands, at + done), step, sweep->channel_step};
            copy_box((Box){to.start + done, to.row_step, to.channel_step}, from, stretch.count, rows,
                     length, grid->flip);
        }
    }
}

/* A load gives every fourth pixel a word, so at stride 1 the four sums are four phases of the
 * outputs, and at stride 2 they are two phases of each half. */
INLINE void multiply_grid(const Grid *grid, const uint8_t *staged, const uint32_t *fours,
                          uint32_t start, words *sums, int64_t vectors, const int stride) {
    const int64_t *reads = grid->reads, count = grid->read_count;
    const int phases = 4 / stride;
    for (; vectors--; staged += stride * BYTE_LANES, sums += 4) {
        words sum[4];
        EACH_OF(4) sum[i] = splat_word(start);
        for (int64_t n = 0; n < count; n++) {
            const uint8_t *from = staged + reads[n];
            EACH_OF(4)
                sum[i] = dot(sum[i], load_bytes(from + i % phases * stride + i / phases * BYTE_LANES),
                             splat_word(fours[n]));
        }
        EACH_OF(4) sums[i] = sum[i];
    }
}

/* Undoes the phases: brings each one's words together, and then takes their bytes in turn. */
#define PHASE_WORD(i, phases)                                                                    \
    ((i) / (phases) / (LANES / 4) * (phases) + (i) % (phases)) * (LANES / 4) +                   \
        (i) / (phases) % (LANES / 4)
#define PHASE_BYTE(i, phases) (i) - (i) % (4 * (phases)) + (i) % (phases) * 4 + (i) / (phases) % 4
#define WORD_OF_2(i) PHASE_WORD(i, 2)
#define WORD_OF_4(i) PHASE_WORD(i, 4)
#define BYTE_OF_2(i) PHASE_BYTE(i, 2)
#define BYTE_OF_4(i) PHASE_BYTE(i, 4)
#define WORDS_OF_2(part) FOUR(WORD_OF_2, 4 * part)
#define WORDS_OF_4(part) FOUR(WORD_OF_4, 4 * part)
#define BYTES_OF_2(part) SIXTEEN(BYTE_OF_2, part)
#define BYTES_OF_4(part) SIXTEEN(BYTE_OF_4, part)

INLINE bytes in_order(bytes x, const int stride) {
    x = (bytes)opaque((vec)(stride == 1 ? SHUFFLE(bits, (bits)x, (bits)x, EACH_PART(WORDS_OF_4))
                                        : SHUFFLE(bits, (bits)x, (bits)x, EACH_PART(WORDS_OF_2))));
    return stride == 1 ? SHUFFLE(bytes, x, x, EACH_PART(BYTES_OF_4))
                       : SHUFFLE(bytes, x, x, EACH_PART(BYTES_OF_2));
}

/* The commonest layer: three words of up to three columns, and then a clamp. It is rounded in the
 * registers, and at stride 1 each load serves two phases. */
INLINE void convolve_3x3(const Grid *grid, const Sink *sink, int64_t filter, const uint8_t *staged,
                         bytes *results, int64_t vectors, const int stride, const bool is_plain) {
    const DepthwiseWeights *w = grid->job->weights;
    const Scaling scaling = scaling_for(sink, filter, true);
    const words start = splat_word(((const uint32_t *)w->bias)[filter]);
    const int64_t reads[3] = {grid->reads[0], grid->reads[1], grid->reads[2]};
    words weights[3];
    EACH_OF(3) weights[i] = splat_word(w->fours[3 * filter + i]);
    for (; vectors--; staged += stride * BYTE_LANES) {
        words sum[4] = {start, start, start, start};
        UNROLLED for (int n = 0; n < 3; n++)
            EACH_OF(4) {
                const int at = stride == 1 ? i / 2 * 2 : i % 2 * 2 + i / 2 * BYTE_LANES;
                const words own = stride == 1 && i % 2 ? weights[n] << 8 : weights[n];
                sum[i] = dot(sum[i], load_bytes(staged + reads[n] + at), own);
            }
        const bytes x =
            quantised(sink, scaling, (const unaligned_vec *)sum, NULL, true, false, is_plain);
        *results++ = in_order(x, stride);
    }
}

INLINE void convolve_grid(const Grid *grid, Stretch stretch, const uint8_t *staged, words *sums,
                          uint8_t *results, int64_t vectors, const int stride) {
    const DepthwiseWeights *w = grid->job->weights;
    const int64_t step = grid->grid_step;
    const Axis *x = &grid->job->sweep->x;
    if (grid->read_count == 3 && (x->taps - 1) * x->dilation < 3 && grid->job->sink.is_one_pass) {
        const Sink sink = grid->job->sink;
        for (int64_t c = 0; c < stretch.count; c++, staged += grid->staged_step, results += step)
            UNROLLED for (int is_plain = 0; is_plain < 2; is_plain++)
                if (is_plain == sink.rounding.is_plain)
                    convolve_3x3(grid, &sink, stretch.filter + c, staged, (bytes *)results, vectors,
                                 stride, is_plain);
        return;
    }
    for (int64_t c = 0, f = stretch.filter; c < stretch.count; c++, f++)
        multiply_grid(grid, staged + c * grid->staged_step, w->fours + f * grid->read_count,
                      ((const uint32_t *)w->bias)[f], sums + c * step / LANES, vectors, stride);
    Epilogue epilogue = w->epilogue;
    epilogue.scales += stretch.filter, epilogue.shifts += stretch.filter;
    const Sink sink = sink_for(&epilogue, true, results, step, NULL, 0);
    finish_rows(&sink, (Rows){(float *)sums, step, stretch.count, vectors * BYTE_LANES});
    for (bytes *y = (bytes *)results; y < (bytes *)(results + stretch.count * step); y++)
        *y = in_order(*y, stride);
}

INLINE void pool_grid(const Grid *grid, Stretch stretch, const uint8_t *staged, uint8_t *results,
                      int64_t vectors, const int stride) {
    const int64_t *reads = grid->reads, count = grid->read_count;
    for (int64_t c = 0; c < stretch.count; c++)
        for (int64_t v = 0; v < vectors; v++) {
            const uint8_t *from = staged + c * grid->staged_step + v * stride * BYTE_LANES;
            bytes best[2] = {0};
            for (int64_t n = 0; n < count; n++)
                EACH_OF(stride)
                    best[i] = larger_bytes(best[i], load_bytes(from + reads[n] + i * BYTE_LANES));
            ((bytes *)(results + c * grid->grid_step))[v] =
                stride == 1 ? best[0] : even_bytes(best[0], best[1]);
        }
}

/* The first and the last row may be wanted only in part. */
static void write_grid(const Grid *grid, Stretch stretch, uint8_t *results) {
    const Sweep *sweep = grid->job->sweep;
    const int64_t width = sweep->x.out_size;
    const uint8_t flip = grid->job->weights->values ? 0 : grid->flip;
    uint8_t *out = grid->job->sink.out + stretch.filter * sweep->out_pitch;
    Box to = {out + banded(sweep->out_bands, stretch.first), width, sweep->out_pitch};
    Box from = {results, grid->grid_width, grid->grid_step};
    int64_t left = stretch.end - stretch.first;
    for (int64_t column = skipped(sweep, stretch); left; column = 0) {
        const int64_t length = least(width - column, left), rows = length < width ? 1 : left / width;
        copy_box(to, (Box){from.start + column, from.row_step, from.channel_step}, stretch.count,
                 rows, length, flip);
        to.start += rows * length, from.start += rows * from.row_step, left -= rows * length;
    }
}

static void grid_tasks(const void *context, Worker *worker) {
    const Grid *grid = context;
    const Depthwise *job = grid->job;
    const Sweep *sweep = job->sweep;
    const int64_t size = job->most_filters * grid->grid_step;
    const int64_t staged_size = job->most_filters * grid->staged_step + sweep->x.size;
    words *sums = allocate(size * sizeof(uint32_t) + size + staged_size);
    if (!sums) return;
    uint8_t *results = (uint8_t *)sums + size * sizeof(uint32_t), *staged = results + size;
    memset(staged, grid->padding, staged_size);
    for (Stretch stretch = {0}; next_stretch(job, worker, &stretch);) {
        for (int64_t p = 0; p < sweep->y.stride; p++) {
            const Box plane = {staged + p * grid->plane_step + sweep->x.padding, grid->line_step,
                               grid->staged_step};
            stage_plane(grid, stretch, input_position(&sweep->y, stretch.top, 0) + p, plane,
                        staged + staged_size - sweep->x.size);
        }
        const int64_t wanted = (stretch.rows - 1) * grid->grid_width + sweep->x.out_size;
        const int64_t vectors = ceil_div(wanted, BYTE_LANES);
        UNROLLED for (int stride = 1; stride <= 2; stride++) {
            if (stride != sweep->x.stride) continue;
            if (!job->weights->values) pool_grid(grid, stretch, staged, results, vectors, stride);
            else convolve_grid(grid, stretch, staged, sums, results, vectors, stride);
        }
        write_grid(grid, stretch, results);
    }
    free(sums);
}

INLINE bool stays_in_bytes(const Depthwise *job) {
    const DepthwiseWeights *w = job->weights;
    const Axis x = job->sweep->x;
    return w->epilogue.input.is_byte && w->epilogue.output.is_byte && !job->residual &&
           (HAS_DOT || !w->values) && w->multiplier == 1 && x.stride <= 2 && x.step == 1;
}

static bool depthwise_in_bytes(Depthwise *job, int64_t bands, int64_t threads) {
    const Axis y = job->sweep->y, x = job->sweep->x;
    const Format format = job->weights->epilogue.input;
    const bool pools = !job->weights->values;
    /* The padding after one line is that before the next. */
    const int64_t reach = input_position(&x, x.out_size - 1, x.taps - 1) + 1;
    const int64_t width = most(x.out_size, ceil_div(most(x.size + x.padding, reach), x.stride));
    Grid grid = {job, width * x.stride, .grid_width = width};
    grid.flip = format.flip ^ (pools ? 0 : PANEL_FLIP);
    grid.padding = pools ? 0 : format.zero ^ PANEL_FLIP;

    const int64_t rows = band_rows(job), that_fit = most(1, STAGED_BYTES / (grid.line_step * y.stride));
    job->most_rows = least(rows, most(that_fit, 2 * y.taps * y.dilation));
    grid.grid_step = ceil_div(job->most_rows * width, BYTE_LANES) * BYTE_LANES;
    grid.plane_step = (job->most_rows + (y.taps - 1) * y.dilation / y.stride + 1) * grid.line_step;
    grid.staged_step = y.stride * grid.plane_step + x.stride * BYTE_LANES + 4;
    job->most_filters = most(1, least(job->most_filters, STAGED_BYTES / grid.staged_step));

    int64_t reads[y.taps * x.taps];
    for (int64_t down = 0; down < y.taps * y.dilation; down += y.dilation)
        for (int64_t s = 0; s < x.taps; s += pools ? 1 : ceil_div(4, x.dilation))
            reads[grid.read_count++] = down % y.stride * grid.plane_step +
                                       down / y.stride * grid.line_step + s * x.dilation;
    grid.reads = reads;
    return run_tasks(grid_tasks, &grid, bands * filter_groups(job), threads, job->sweep->out_bands.gap);
}
