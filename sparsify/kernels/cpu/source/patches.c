/* Tiles that are patches: a few output rows by one or two vectors.
 *
 * The taps of one column of the window then read the same lines of the panel, each a line further
 * down. So a 3x3 layer gathers little more than a third as much, and more channels fit in a block.
 */

#define MOST_VECTORS 14 /* in any tile; leaves one of AVX2's 16 registers for the weight */

/* Mirrors abi.py. For each channel, column of the window and phase of the vertical stride, the
 * panel has `lines` lines of `across` vectors. `across` is 0 where tiles are runs of pixels. */
typedef struct {
    int64_t across, phases, lines;
} PatchShape;

/* Where each vector of one patch belongs, row by row. */
typedef struct {
    int64_t vectors, across, width; /* `width` counts the lanes that hold pixels */
    int64_t pixels[MOST_VECTORS], out[MOST_VECTORS], residual[MOST_VECTORS];
    uint32_t ragged; /* those that would reach into another band, or past the patch */
    Bands out_bands, residual_bands;
} Patch;

static int64_t patch_count(PatchShape shape, const Sweep *sweep, int64_t most_vectors) {
    return sweep->batch * ceil_div(sweep->y.out_size, most_vectors / shape.across) *
           ceil_div(sweep->x.out_size, shape.across * LANES);
}

/* A row's last vector overlaps the one before. In rows shorter than a vector, each spills into the
 * next row, which is written after it. */
NOINLINE void plan_patch(Patch *patch, Route *result, PatchShape shape, const Sweep *shared,
                         int64_t number, int64_t most_vectors) {
    const Sweep sweep = *shared;
    const Axis *y = &sweep.y, *x = &sweep.x;
    const int64_t most_rows = most_vectors / shape.across, down = ceil_div(y->out_size, most_rows);
    const int64_t columns = ceil_div(x->out_size, shape.across * LANES);
    const int64_t image = number / (down * columns), level = number / columns % down;
    const int64_t top = level * y->out_size / down, rows = (level + 1) * y->out_size / down - top;
    const int64_t first_row = image * y->out_size + top, end = (first_row + rows) * x->out_size;
    const Bands residual_bands = {sweep.out_bands.pixels, sweep.residual_gap};
    const Bands either = sweep.residual_gap ? residual_bands : sweep.out_bands;
    *patch = (Patch){rows * shape.across, shape.across, least(x->out_size, LANES),
                     .out_bands = sweep.out_bands, .residual_bands = residual_bands};
    Route route = {result->pieces, result->masks, .step = x->stride * x->step};

    const int64_t lines = shape.lines - most_rows + rows;
    const int64_t nearby = image * sweep.image_step + least(top * y->stride, y->size - 1) * y->step;
    for (int64_t a = 0; a < shape.across; a++) {
        const int64_t left =
            least((number % columns * shape.across + a) * LANES, x->out_size - patch->width);
        for (int64_t r = 0, v = a; r < rows; r++, v += shape.across) {
            const int64_t pixel = patch->pixels[v] = (first_row + r) * x->out_size + left;
            patch->out[v] = banded(sweep.out_bands, pixel);
            patch->residual[v] = banded(residual_bands, pixel);
            patch->ragged |= (pixel + LANES > end || unbroken(either, pixel, LANES) < LANES) << v;
        }
        for (int64_t s = 0; s < x->taps; s++) {
            const int64_t column = input_position(x, left, s);
            const bits read = (bits){LANE_NUMBERS} * (int32_t)x->stride + (int32_t)column;
            const bits mask = (read >= 0) & (read < (int32_t)x->size);
            for (int64_t p = 0; p < shape.phases; p++)
                for (int64_t i = 0; i < lines; i++) {
                    const int64_t row = input_position(y, top + i, 0) + p;
                    const int64_t from =
                        image * sweep.image_step + row_start(&sweep, row) + column * x->step;
                    const int64_t to = ((s * shape.phases + p) * shape.lines + i) * shape.across + a;
                    if (is_inside(y, row)) add_piece(&route, route.count++, (Piece){from, to}, mask);
                    else add_piece(&route, route.count++, (Piece){nearby, to}, (bits){0});
                }
        }
    }
    route.leading = route.count;
    complete_route(&route, sweep.bands, LANES);
    *result = route;
}
