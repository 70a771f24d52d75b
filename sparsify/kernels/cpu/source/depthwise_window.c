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
    int64_t channels, staged_step, sums_step;
} Slide;

/* `taps` is 0 for any height, stride and dilation. Weights are by column, and then by row. */
INLINE void slide_block(const Slide *slide, const float *lines, const float *weights, float bias,
                        float *out, const int rows, const int taps, const int stride) {
    vec sum[MOST_ROWS];
    UNROLLED for (int r = 0; r < rows; r++) sum[r] = splat(bias);
    for (int64_t s = 0; s < slide->width; s++) {
        const float *line = lines + slide->columns[s];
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
    UNROLLED for (int r = 0; r < rows; r++, out += slide->out_step) store(out, sum[r]);
}

/* A row's last vector spills into the next row, so it goes first and is overwritten. */
INLINE void slide_window(const Slide *shared, const float *staged, const float *weights,
                         const float *bias, float *sums, const int rows, const int taps,
                         const int stride) {
    const Slide slide = *shared;
    for (int64_t c = 0; c < slide.channels; c++) {
        const float *lines = staged + c * slide.staged_step;
        float *out = sums + c * slide.sums_step;
        for (int64_t b = 0; b < slide.blocks; b++) {
            for (int64_t at = (slide.across - 1) * LANES; at >= 0; at -= LANES)
                slide_block(&slide, lines + at, weights, bias[c], out + at, rows, taps, stride);
            lines += rows * slide.row_step, out += rows * slide.out_step;
        }
        weights += slide.height * slide.width;
    }
}

typedef void Slider(const Slide *, const float *, const float *, const float *, float *);

#define EACH_HEIGHT(X, taps, stride)                                                             \
    X(5, taps, stride) X(6, taps, stride) X(7, taps, stride) X(8, taps, stride)
#define EACH_SLIDER(X)                                                                           \
    EACH_HEIGHT(X, 0, 0) EACH_HEIGHT(X, 3, 1) EACH_HEIGHT(X, 3, 2) EACH_HEIGHT(X, 5, 1)          \
    EACH_HEIGHT(X, 5, 2) EACH_HEIGHT(X, 7, 1) EACH_HEIGHT(X, 7, 2)
#define DEFINE_SLIDER(rows, taps, stride)                                                        \
    static void slide_##rows##_##taps##_##stride(const Slide *slide, const float *staged,        \
                                                 const float *weights, const float *bias,        \
                                                 float *sums) {                                  \
        slide_window(slide, staged, weights, bias, sums, rows, taps, stride ? stride : 1);       \
    }
#define LIST_SLIDER(rows, taps, stride) slide_##rows##_##taps##_##stride,
EACH_SLIDER(DEFINE_SLIDER)

static Slider *slider_for(const Axis *y, int64_t rows, bool is_upright) {
    static Slider *const sliders[] = {EACH_SLIDER(LIST_SLIDER)};
    bool is_common = is_upright && y->dilation == 1 && y->stride <= 2 &&
                     (y->taps == 3 || y->taps == 5 || y->taps == 7);
    int64_t kind = is_common ? y->taps - 3 + y->stride : 0;
    return sliders[kind * (MOST_ROWS - FEWEST_ROWS + 1) + rows - FEWEST_ROWS];
}
