/* A 3x3 convolution by Winograd's F(4x4, 3x3), as tasks: each a tile by a bundle of filters.
 *
 * A square is 4x4 outputs. A tile is some consecutive squares, and a span some side by side.
 */

#define SPAN_SQUARES 8
#define MOST_CANCELLED 16.0f /* the points' size over a pixel's outputs', which is usually 1 to 4 */
#define LINE_VECTORS ((SPAN_SQUARES * SQUARE + PATCH - SQUARE) * BUNDLE_VECTORS)

/* Mirrors abi.py. */
typedef struct {
    const unaligned_vec *values; /* by bundle, block of channels, tap, channel and filter */
    const float *bias;
    int64_t filters, most_squares;
    Epilogue epilogue;
} WinogradWeights;

typedef struct {
    const WinogradWeights *weights;
    const Sweep *sweep;
    const float *x, *residual;
    int64_t residual_pitch;
    float *out;
    int64_t down, across; /* squares in an image */
    int64_t squares, tiles, bundles, blocks;
} Winograd;

typedef struct {
    int64_t image, top, left; /* of the first output */
    int64_t squares;
} Span;

static Span span_at(const Winograd *job, int64_t square, int64_t end) {
    int64_t row = square / job->across, column = square % job->across;
    int64_t squares = least(least(end - square, job->across - column), SPAN_SQUARES);
    return (Span){row / job->down, row % job->down * SQUARE, column * SQUARE, squares};
}

/* What a span reads from one bundle of channels, padding included. */
static void read_patches(const Winograd *job, Span span, int64_t channel,
                         vec lines[PATCH][LINE_VECTORS]) {
    const Sweep *sweep = job->sweep;
    const int64_t left = span.left - sweep->x.padding, width = span.squares * SQUARE + 2;
    const int64_t begin = least(most(-left, 0), width), end = least(sweep->x.size - left, width);
    const float *planes = job->x + span.image * sweep->image_step + channel * sweep->channel_step;
    for (int r = 0; r < PATCH; r++) {
        int64_t row = input_position(&sweep->y, span.top, r), filled = 0;
        if (is_inside(&sweep->y, row) && begin < end) {
            for (int64_t i = 0; i < begin * BUNDLE_VECTORS; i++) lines[r][i] = splat(0);
            read_bundles(lines[r] + begin * BUNDLE_VECTORS,
                         planes + row * sweep->y.step + (left + begin), sweep->channel_step,
                         sweep->channels - channel, end - begin);
            filled = end;
        }
        for (int64_t i = filled * BUNDLE_VECTORS; i < width * BUNDLE_VECTORS; i++)
            lines[r][i] = splat(0);
    }
}

/* `inputs` is indexed by block of channels, point, square and channel. */
NOINLINE void transform_patches(const Winograd *job, int64_t first, int64_t end, vec *inputs) {
    const int64_t pitch = input_pitch(end - first);
    vec lines[PATCH][LINE_VECTORS];
    for (int64_t channel = 0; channel < job->sweep->channels; channel += BUNDLE) {
        vec *to = inputs + channel / DEPTH * POINTS * pitch + channel % DEPTH / LANES;
        for (int64_t square = first; square < end;) {
            Span span = span_at(job, square, end);
            read_patches(job, span, channel, lines);
            for (int64_t i = 0; i < (span.squares * SQUARE + 2) * BUNDLE_VECTORS; i++)
                transform_input(&lines[0][i], LINE_VECTORS, &lines[0][i], LINE_VECTORS);
            for (int64_t s = 0; s < span.squares; s++, square++, to += DEPTH / LANES)
                for (int r = 0; r < PATCH; r++)
                    UNROLLED for (int v = 0; v < BUNDLE_VECTORS; v++)
                        transform_input(&lines[r][s * SQUARE * BUNDLE_VECTORS + v], BUNDLE_VECTORS,
                                        to + r * PATCH * pitch + v, pitch);
        }
    }
}

/* Writes square `s` of a span. False if rounding may have drowned one of its outputs.
 *
 * The transforms round in proportion to the largest input of the whole square, so a huge pixel
 * would spoil outputs whose window does not hold it. NaN and Inf would spread likewise.
 */
INLINE bool transform_sums(const vec *sums, int64_t pitch, int64_t rows, int64_t columns, int64_t s,
                           vec lines[SQUARE][LINE_VECTORS]) {
    vec points = splat(0), outputs[SQUARE][SQUARE] = {0};
    for (int v = 0; v < BUNDLE_VECTORS; v++, sums++) {
        vec halfway[PATCH][SQUARE], column[SQUARE];
        for (int r = 0; r < PATCH; r++) {
            const vec *m = sums + r * PATCH * pitch;
            transform_output(m, pitch, halfway[r], 1);
            points += magnitude(m[0]) + magnitude(m[pitch]) + magnitude(m[2 * pitch]) +
                      (magnitude(m[3 * pitch]) + magnitude(m[4 * pitch]) + magnitude(m[5 * pitch]));
        }
        for (int c = 0; c < SQUARE; c++) {
            transform_output(&halfway[0][c], SQUARE, column, 1);
            UNROLLED for (int r = 0; r < SQUARE; r++) {
                outputs[r][c] += magnitude(column[r]);
                lines[r][(s * SQUARE + c) * BUNDLE_VECTORS + v] = column[r] / OUTPUT_SCALE;
            }
        }
    }
    /* One output may be near zero by chance, but a pixel's outputs for a whole bundle are not. */
    const float enough = total(points) / MOST_CANCELLED;
    bool is_sound = true;
    for (int r = 0; r < rows; r++)
        for (int c = 0; c < columns; c++) {
            float size = total(outputs[r][c]);
            is_sound &= (size >= enough) & (size <= __FLT_MAX__);
        }
    return is_sound;
}

NOINLINE void convolve_directly(const Winograd *job, Span span, int64_t s,
                                const unaligned_vec *filters, vec lines[SQUARE][LINE_VECTORS]) {
    vec patches[PATCH][LINE_VECTORS];
    const Span square = {span.image, span.top, span.left + s * SQUARE, 1};
    for (int r = 0; r < SQUARE; r++)
        memset(lines[r] + s * SQUARE * BUNDLE_VECTORS, 0, SQUARE * BUNDLE_VECTORS * sizeof(vec));
    for (int64_t first = 0; first < job->sweep->channels; first += BUNDLE) {
        read_patches(job, square, first, patches);
        for (int r = 0; r < SQUARE; r++) {
            vec sums[SQUARE][BUNDLE_VECTORS] = {0};
            for (int64_t i = 0; i < least(BUNDLE, job->sweep->channels - first); i++) {
                const int64_t channel = first + i;
                const unaligned_vec *filter =
                    filters + (channel / DEPTH * TAPS * DEPTH + channel % DEPTH) * BUNDLE_VECTORS;
                for (int tap = 0; tap < TAPS; tap++) {
                    const float *line = (const float *)patches[r + tap / 3] + tap % 3 * BUNDLE + i;
                    UNROLLED for (int c = 0; c < SQUARE; c++)
                        UNROLLED for (int v = 0; v < BUNDLE_VECTORS; v++)
                            sums[c][v] += line[c * BUNDLE] * filter[tap * DEPTH * BUNDLE_VECTORS + v];
                }
            }
            for (int c = 0; c < SQUARE; c++)
                for (int v = 0; v < BUNDLE_VECTORS; v++)
                    lines[r][(s * SQUARE + c) * BUNDLE_VECTORS + v] += sums[c][v];
        }
    }
}

INLINE void finish_span(const Winograd *job, Span span, int64_t filter,
                        vec lines[SQUARE][LINE_VECTORS]) {
    const WinogradWeights *w = job->weights;
    const Sweep *sweep = job->sweep;
    const int64_t pixels = least(span.squares * SQUARE, sweep->x.out_size - span.left);
    const int64_t vectors = pixels * BUNDLE_VECTORS;
    const Activation activation = w->epilogue.activation;
    const bool adds_last = job->residual && w->epilogue.adds_last;
    const int64_t corner =
        span.image * sweep->out_image_step + span.top * sweep->x.out_size + span.left;
    for (int64_t r = 0; r < least(SQUARE, sweep->y.out_size - span.top); r++) {
        vec *line = lines[r], residual[LINE_VECTORS];
        int64_t at = corner + r * sweep->x.out_size;
        if (job->residual)
            read_bundles(residual, job->residual + filter * job->residual_pitch + at,
                         job->residual_pitch, w->filters - filter, pixels);
        for (int64_t i = 0; i < vectors; i += BUNDLE_VECTORS)
            UNROLLED for (int v = 0; v < BUNDLE_VECTORS; v++) {
                vec sum = line[i + v] + load(w->bias + filter + v * LANES);
                if (job->residual && !adds_last) sum += residual[i + v];
                line[i + v] = activation.code == RELU ? relu(sum) : sum;
            }
        if (activation.code > RELU) activate(line, line, vectors, activation);
        for (int64_t i = 0; adds_last && i < vectors; i++) line[i] += residual[i];
        write_bundles(line, job->out + filter * sweep->out_pitch + at, sweep->out_pitch,
                      w->filters - filter, pixels);
    }
}

NOINLINE void convolve_bundle(const Winograd *job, int64_t first, int64_t end, int64_t bundle,
                              const vec *inputs, vec *sums) {
    const int64_t squares = end - first, block_vectors = TAPS * DEPTH * BUNDLE_VECTORS;
    const unaligned_vec *filters = job->weights->values + bundle * job->blocks * block_vectors;
    for (int64_t i = 0; i < job->blocks; i++)
        multiply_points(filters + i * block_vectors, inputs + i * POINTS * input_pitch(squares),
                        sums, squares, least(DEPTH, job->sweep->channels - i * DEPTH), i == 0);
    for (int64_t square = first; square < end;) {
        Span span = span_at(job, square, end);
        vec lines[SQUARE][LINE_VECTORS];
        const int64_t rows = least(SQUARE, job->sweep->y.out_size - span.top);
        for (int64_t s = 0; s < span.squares; s++) {
            const vec *own = sums + (square + s - first) * BUNDLE_VECTORS;
            int64_t columns = least(SQUARE, job->sweep->x.out_size - span.left - s * SQUARE);
            if (!transform_sums(own, sum_pitch(squares), rows, columns, s, lines))
                convolve_directly(job, span, s, filters, lines);
        }
        finish_span(job, span, bundle * BUNDLE, lines);
        square += span.squares;
    }
}

static void winograd_tasks(const void *context, Worker *worker) {
    const Winograd *job = context;
    const int64_t squares = ceil_div(job->squares, job->tiles);
    vec *inputs = allocate(job->blocks * POINTS * input_pitch(squares) * sizeof(vec));
    vec *sums = allocate(POINTS * sum_pitch(squares) * sizeof(vec));
    for (int64_t transformed = -1, task; inputs && sums && next_task(worker, &task);) {
        int64_t tile = task / job->bundles, first = tile * job->squares / job->tiles;
        int64_t end = (tile + 1) * job->squares / job->tiles;
        if (tile != transformed) transform_patches(job, first, end, inputs);
        transformed = tile;
        convolve_bundle(job, first, end, task % job->bundles, inputs, sums);
    }
    free(inputs), free(sums);
}

/* Needs contiguous rows. `out` and `residual` are channel-major. */
EXPORT bool winograd(const WinogradWeights *weights, const Sweep *sweep, const float *x,
                     const float *residual, int64_t residual_pitch, float *out, int64_t threads) {
    int64_t down = ceil_div(sweep->y.out_size, SQUARE);
    int64_t across = ceil_div(sweep->x.out_size, SQUARE);
    int64_t squares = sweep->batch * down * across;
    int64_t tiles = ceil_div(squares, weights->most_squares);
    int64_t bundles = ceil_div(weights->filters, BUNDLE), blocks = ceil_div(sweep->channels, DEPTH);
    Winograd job = {weights, sweep,  x,       residual, residual_pitch, out,
                    down,    across, squares, tiles,    bundles,        blocks};
    return run_tasks(winograd_tasks, &job, tiles * bundles, threads, false);
}
