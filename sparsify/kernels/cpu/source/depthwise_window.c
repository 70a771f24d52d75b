/* Slides one channel's window over staged lines, some output rows by one vector at a time.
 *
 * A column of the window stays in registers, so each vector that is loaded serves all its taps.
 */

#define FEWEST_ROWS 5
#define MOST_ROWS 8 /* with seven weights and the input, all of AVX2's registers */

/* Steps count floats. */
typedef struct {
    const int64_t *columns; /* where in a line each column of the window reads */
    int64_t height, width;  /* of the window */
    int64_t line_step, tap_step, row_step; /* between lines, a column's taps, and output rows */
    int64_t out_step;
    int64_t across, blocks; /* vectors in a row, and blocks of rows */
    int64_t last_column, last_row; /* where the last of each start, which may overlap the others */
    int64_t channels, staged_step, sums_step;
    Bounds bounds;
} Slide;

/* `taps` is 0 for any height, stride and dilation, and -1 for a maximum over any window. Weights are
 * by column, and then by row. */
INLINE void slide_block(const Slide *slide, const float *lines, const float *weights, float bias,
                        float *out, const int rows, const int taps, const int stride) {
    vec sum[MOST_ROWS];
    UNROLLED for (int r = 0; r < rows; r++) sum[r] = splat(bias);
    for (int64_t s = 0; s < slide->width; s++) {
        const float *line = lines + slide->columns[s];
        if (taps < 0) {
            for (int64_t t = 0; t < slide->height; t++, line += slide->tap_step)
                EACH_OF(rows) sum[i] = larger(sum[i], load(line + i * slide->row_step));
            continue;
        }
        if (!taps) {
            for (int64_t t = 0; t < slide->height; t++, weights++, line += slide->tap_step)
                UNROLLED for (int r = 0; r < rows; r++)
                    sum[r] += *weights * load(line + r * slide->row_step);
            continue;
        }
        vec w[7];
        UNROLLED for (int t = 0; t < taps; t++) w[t] = splat(*weights++);
        _Pragma("GCC unroll 24") for (int i = 0; i < (rows - 1) * stride + taps; i++) {
            vec x = load(line);
            line += slide->line_step;
            __asm__("" : "+r"(line)); /* or each line's offset would want a register */
            UNROLLED for (int t = 0; t < taps; t++)
                if (i >= t && (i - t) % stride == 0 && (i - t) / stride < rows)
                    sum[(i - t) / stride] += w[t] * x;
        }
    }
    UNROLLED for (int r = 0; r < rows; r++, out += slide->out_step)
        store(out, lowered(raised(sum[r], slide->bounds.low), slide->bounds.high));
}

/* A row's last vector may spill into the next row, so it goes first and is overwritten. */
INLINE void slide_window(const Slide *shared, const float *staged, const float *weights,
                         const float *bias, float *sums, const int rows, const int taps,
                         const int stride) {
    const Slide slide = *shared;
    for (int64_t c = 0; c < slide.channels; c++) {
        const float start = taps < 0 ? -__builtin_inff() : bias ? bias[c] : 0;
        for (int64_t b = 0; b < slide.blocks; b++) {
            const int64_t row = least(b * rows, slide.last_row);
            const float *lines = staged + c * slide.staged_step + row * slide.row_step;
            float *out = sums + c * slide.sums_step + row * slide.out_step;
            for (int64_t next = (slide.across - 1) * LANES; next >= 0; next -= LANES) {
                const int64_t at = least(next, slide.last_column);
                slide_block(&slide, lines + at, weights, start, out + at, rows, taps, stride);
            }
        }
        if (taps >= 0) weights += slide.height * slide.width;
    }
}

typedef void Slider(const Slide *, const float *, const float *, const float *, float *);

#define EACH_HEIGHT(X, name, taps, stride)                                                       \
    X(name, 5, taps, stride) X(name, 6, taps, stride) X(name, 7, taps, stride)                   \
    X(name, 8, taps, stride)
#define EACH_SLIDER(X)                                                                           \
    EACH_HEIGHT(X, any, 0, 1) EACH_HEIGHT(X, 3_1, 3, 1) EACH_HEIGHT(X, 3_2, 3, 2)                \
    EACH_HEIGHT(X, 5_1, 5, 1) EACH_HEIGHT(X, 5_2, 5, 2) EACH_HEIGHT(X, 7_1, 7, 1)                \
    EACH_HEIGHT(X, 7_2, 7, 2) EACH_HEIGHT(X, largest, -1, 1)
#define LARGEST_OF_ANY 7 /* its place among those */
#define DEFINE_SLIDER(name, rows, taps, stride)                                                  \
    static void slide_##name##_##rows(const Slide *slide, const float *staged,                   \
                                      const float *weights, const float *bias, float *sums) {    \
        slide_window(slide, staged, weights, bias, sums, rows, taps, stride);                    \
    }
#define LIST_SLIDER(name, rows, taps, stride) slide_##name##_##rows,
EACH_SLIDER(DEFINE_SLIDER)

static Slider *slider_of_kind(int64_t kind, int64_t rows) {
    static Slider *const sliders[] = {EACH_SLIDER(LIST_SLIDER)};
    return sliders[kind * (MOST_ROWS - FEWEST_ROWS + 1) + rows - FEWEST_ROWS];
}

static Slider *slider_for(const Axis *y, int64_t rows, bool is_upright) {
    bool is_common = is_upright && y->dilation == 1 && y->stride <= 2 &&
                     (y->taps == 3 || y->taps == 5 || y->taps == 7);
    return slider_of_kind(is_common ? y->taps - 3 + y->stride : 0, rows);
}
