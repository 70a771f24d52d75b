/* Fills a panel: for one tile of output pixels, an aligned row for each channel and tap.
 *
 * A route says where each vector of a row comes from, and serves every channel. Padding is a
 * bitwise mask, not a product with zero, so a NaN next door cannot leak in. Vectors have `lanes`
 * pixels: LANES floats, or BYTE_LANES bytes.
 */

/* Some lanes of one panel vector. Lane i reads `from + i * step`. */
typedef struct {
    int64_t from, to;
} Piece;

typedef struct {
    Piece *pieces; /* one for each vector, then further ones for vectors that span rows */
    bits *masks;
    int64_t leading, count;
    int64_t step;
    int64_t lowest, highest; /* bounds on what whole-vector loads would touch */
    bool is_straight;        /* one tap, whose vectors follow each other and need no padding */
} Route;

/* The lanes of one vector that lie in one output row. */
typedef struct {
    int64_t image, row, column; /* the column that lane 0 would have */
    int32_t begin, end;
} Run;

/* For that many vectors of each channel's panel. */
INLINE int64_t most_pieces(const Sweep *sweep, int64_t vectors, int lanes) {
    int64_t runs = least(lanes, ceil_div(lanes - 1, sweep->x.out_size) + 1);
    int64_t pixels = sweep->batch * sweep->y.size * sweep->x.size;
    int64_t crossings = sweep->bands.gap ? least(lanes, pixels / sweep->bands.pixels) : 0;
    return vectors * (runs + crossings);
}

/* Moves `next` past one vector's pixels. */
INLINE int split_into_runs(const Sweep *sweep, Run *next, Run *runs, int lanes) {
    int count = 0;
    for (int32_t lane = 0; lane < lanes && next->image < sweep->batch;) {
        int32_t length = least(lanes - lane, sweep->x.out_size - next->column);
        runs[count++] = (Run){next->image, next->row, next->column - lane, lane, lane + length};
        lane += length;
        next->column += length;
        if (next->column < sweep->x.out_size) continue;
        next->column = 0;
        if (++next->row == sweep->y.out_size) next->row = 0, next->image++;
    }
    return count;
}

INLINE void add_piece(Route *route, int64_t slot, Piece piece, bits mask) {
    route->pieces[slot] = piece, route->masks[slot] = mask;
}

/* Those of a run that read a column of the image, where lane 0 would read `column`. */
INLINE bits inside(const Axis *x, Run run, int64_t column, const int lanes) {
    if (lanes == BYTE_LANES)
        return bytes_between(column < 0 ? most(run.begin, ceil_div(-column, x->stride)) : run.begin,
                             least(run.end, ceil_div(x->size - column, x->stride)));
    const bits lane = {LANE_NUMBERS}, columns = lane * (int32_t)x->stride + (int32_t)column;
    return (lane >= run.begin) & (lane < run.end) & (columns >= 0) & (columns < (int32_t)x->size);
}

/* Routes vector `v` of every tap's row. Runs that read on from each other share a piece. */
INLINE void route_vector(Route *route, const Sweep *sweep, const Run *runs, const int run_count,
                         int64_t v, int64_t vectors, int64_t row_vectors, const int lanes) {
    const Axis *y = &sweep->y, *x = &sweep->x;
    for (int64_t s = 0; s < x->taps; s++) {
        bits lanes_inside[BYTE_LANES];
        int64_t corners[BYTE_LANES];
        for (int i = 0; i < run_count; i++) {
            int64_t column = input_position(x, runs[i].column, s);
            lanes_inside[i] = inside(x, runs[i], column, lanes);
            corners[i] = runs[i].image * sweep->image_step + column * x->step;
        }
        for (int64_t r = 0, tap = s; r < y->taps; r++, tap += x->taps) {
            int64_t slot = tap * vectors + v, to = tap * row_vectors + v;
            /* A vector of padding loads too, so it loads what this core holds anyway. */
            int64_t from = runs[0].image * sweep->image_step +
                           least(runs[0].row * y->stride, y->size - 1) * y->step;
            bits mask = {0};
            bool started = false;
            for (int i = 0; i < run_count; i++) {
                int64_t row = input_position(y, runs[i].row, r);
                if (!is_inside(y, row)) continue;
                int64_t source = corners[i] + row_start(sweep, row);
                if (started && source != from) {
                    add_piece(route, slot, (Piece){from, to}, mask);
                    slot = route->count++, mask = (bits){0};
                }
                mask |= lanes_inside[i], from = source, started = true;
            }
            add_piece(route, slot, (Piece){from, to}, mask);
        }
    }
}

/* Moves each piece to its band. Lanes that lie in a later one become further pieces. */
static void follow_bands(Route *route, Bands bands, int lanes) {
    const int size = sizeof(bits) / lanes;
    for (int64_t i = 0, count = route->count; i < count; i++) {
        const Piece piece = route->pieces[i];
        int64_t band = most(0, piece.from) / bands.pixels, slot = i;
        route->pieces[i].from += band * bands.gap;
        if (piece.from + (lanes - 1) * route->step < (band + 1) * bands.pixels) continue;
        const bytes wanted = (bytes)route->masks[i];
        route->masks[i] = (bits){0};
        for (int lane = 0, started = false; lane < lanes; lane++) {
            if (!wanted[lane * size]) continue;
            int64_t own = (piece.from + lane * route->step) / bands.pixels;
            if (!started || own != band) {
                if (started) slot = route->count++;
                band = own, started = true;
                add_piece(route, slot, (Piece){piece.from + band * bands.gap, piece.to}, (bits){0});
            }
            route->masks[slot] |= bytes_between(lane * size, (lane + 1) * size);
        }
    }
}

INLINE void bound_route(Route *route, int lanes) {
    int64_t lowest = INT64_MAX, highest = INT64_MIN;
    for (int64_t i = 0; i < route->count; i++) {
        lowest = least(lowest, route->pieces[i].from);
        highest = most(highest, route->pieces[i].from);
    }
    route->lowest = lowest, route->highest = highest + lanes * route->step;
}

static void complete_route(Route *route, Bands bands, int lanes) {
    bound_route(route, lanes);
    if (!bands.gap) return;
    const int64_t band = most(0, route->lowest) / bands.pixels, shift = band * bands.gap;
    if (route->highest > (band + 1) * bands.pixels)
        return follow_bands(route, bands, lanes), bound_route(route, lanes);
    for (int64_t i = 0; i < route->count; i++) route->pieces[i].from += shift;
    route->lowest += shift, route->highest += shift;
}

/* For a pointwise layer over one row, unless the tile crosses into another band. */
INLINE bool plan_straight(Route *route, const Sweep *sweep, int64_t first_pixel, int64_t pixels,
                          const int lanes) {
    const Axis *y = &sweep->y, *x = &sweep->x;
    const int64_t vectors = ceil_div(pixels, lanes), size = sizeof(bits) / lanes;
    pixels = least(pixels, x->size - first_pixel);
    if (sweep->batch * y->out_size * y->taps * x->taps != 1 || y->padding || x->padding ||
        x->stride * x->step != 1 || x->out_size != x->size ||
        unbroken(sweep->bands, first_pixel, pixels) < pixels)
        return false;
    const int64_t from = banded(sweep->bands, first_pixel);
    for (int64_t v = 0; v < vectors; v++)
        add_piece(route, v, (Piece){from + v * lanes, v},
                  bytes_between(0, (pixels - v * lanes) * size));
    *route = (Route){route->pieces, route->masks, vectors, vectors, 1, from, from + vectors * lanes,
                     true};
    return true;
}

/* `row_vectors` is the distance between two taps' rows. */
INLINE void plan_lanes(Route *result, const Sweep *shared, int64_t first_pixel, int64_t pixels,
                       int64_t row_vectors, const int lanes) {
    if (plan_straight(result, shared, first_pixel, pixels, lanes)) return;
    /* Local copies, which the stores of pieces cannot alias. */
    const Sweep sweep = *shared;
    const int64_t vectors = ceil_div(pixels, lanes);
    Route route = {result->pieces, result->masks};
    route.count = route.leading = sweep.y.taps * sweep.x.taps * vectors;
    route.step = sweep.x.stride * sweep.x.step;

    int64_t line = first_pixel / sweep.x.out_size;
    Run next = {line / sweep.y.out_size, line % sweep.y.out_size, first_pixel % sweep.x.out_size,
                0, 0};
    for (int64_t v = 0; v < vectors; v++) {
        Run runs[BYTE_LANES];
        int count = split_into_runs(&sweep, &next, runs, least(lanes, pixels - v * lanes));
        if (count == 1) route_vector(&route, &sweep, runs, 1, v, vectors, row_vectors, lanes);
        else route_vector(&route, &sweep, runs, count, v, vectors, row_vectors, lanes);
    }
    complete_route(&route, sweep.bands, lanes);
    *result = route;
}

NOINLINE void plan_route(Route *route, const Sweep *sweep, int64_t first_pixel, int64_t vectors,
                         int64_t row_vectors, Format format) {
    if (format.is_byte) plan_lanes(route, sweep, first_pixel, vectors * LANES, row_vectors, BYTE_LANES);
    else plan_lanes(route, sweep, first_pixel, vectors * LANES, row_vectors, LANES);
}

INLINE void gather_vectors(const Route *route, const float *x, int64_t channel_step, vec *panel,
                           int64_t panel_step, const int channels, const int step) {
    const Piece *pieces = route->pieces;
    const bits *masks = route->masks;
    const int64_t leading = route->leading, count = route->count;
#define GATHER(begin, end, assign)                                                               \
    for (int64_t i = begin; i < end; i++) {                                                      \
        const float *from = x + pieces[i].from;                                                  \
        bits *to = (bits *)panel + pieces[i].to, mask = masks[i];                                \
        UNROLLED for (int c = 0; c < channels; c++, from += channel_step)                        \
            to[c * panel_step] assign mask & (bits)(step == 1 ? load(from) : load_even(from));   \
    }
    GATHER(0, leading, =)
    GATHER(leading, count, |=)
#undef GATHER
}

/* `count` elements from `first` on: in place, or in `spare` if some lie outside the input. */
INLINE const void *within(const void *x, int64_t first, int64_t count, int64_t extent, void *spare,
                          const int size) {
    if (first >= 0 && first + count <= extent) return (const char *)x + first * size;
    const int64_t begin = most(first, 0), end = least(first + count, extent);
    if (begin < end)
        memcpy((char *)spare + (begin - first) * size, (const char *)x + begin * size,
               (end - begin) * size);
    return spare;
}

/* One channel, at a step of 1 or 2, where a whole vector could reach outside the input. */
static void gather_at_the_edge(const Route *route, const float *x, int64_t offset, int64_t extent,
                               bits *panel) {
    float spare[2 * LANES] = {0};
    for (int64_t i = 0; i < route->count; i++) {
        const Piece piece = route->pieces[i];
        const float *from =
            within(x, offset + piece.from, route->step * LANES, extent, spare, sizeof(float));
        const bits read = route->masks[i] & (bits)(route->step == 1 ? load(from) : load_even(from));
        if (i < route->leading) panel[piece.to] = read;
        else panel[piece.to] |= read;
    }
}

/* For any step. */
static void gather_lanes(const Route *route, const float *x, int64_t channel_step, vec *panel,
                         int64_t panel_step, int64_t channels) {
    for (int64_t i = 0; i < route->count; i++) {
        const Piece piece = route->pieces[i];
        if (i < route->leading)
            for (int64_t c = 0; c < channels; c++) panel[piece.to + c * panel_step] = splat(0);
        for (int lane = 0; lane < LANES; lane++) {
            if (!route->masks[i][lane]) continue;
            const float *from = x + (piece.from + lane * route->step);
            float *to = (float *)(panel + piece.to) + lane;
            for (int64_t c = 0; c < channels; c++)
                to[c * panel_step * LANES] = from[c * channel_step];
        }
    }
}

/* For channels-last input: transposes four pixels by four channels at a time. */
static void gather_transposed(const Route *route, const float *x, vec *panel, int64_t panel_step,
                              int64_t channels) {
    static const float zeros[4];
    for (int64_t i = 0; i < route->count; i++) {
        const Piece piece = route->pieces[i];
        const bool leads = i < route->leading;
        for (int lane = 0; lane < LANES; lane += 4) {
            const float *from[4];
            int64_t advance[4];
            UNROLLED for (int p = 0; p < 4; p++) {
                bool is_read = route->masks[i][lane + p];
                from[p] = is_read ? x + (piece.from + (lane + p) * route->step) : zeros;
                advance[p] = is_read ? 4 : 0;
            }
            quad *to = (quad *)(panel + piece.to) + lane / 4;
            for (int64_t c = 0; c < channels; c += 4) {
                quad rows[4];
                UNROLLED for (int p = 0; p < 4; p++)
                    memcpy(&rows[p], from[p], sizeof(quad)), from[p] += advance[p];
                transpose(rows);
                UNROLLED for (int p = 0; p < 4; p++, to += panel_step * (LANES / 4)) {
                    if (leads) *to = rows[p];
                    else *to |= rows[p];
                }
            }
        }
    }
}

NOINLINE void gather(const Route *route, const Sweep *sweep, const float *x, int64_t channel,
                     int64_t end, vec *panel, int64_t panel_step) {
    const int64_t pitch = sweep->channel_step, step = route->step;
    if (step != 1 && step != 2) {
        int64_t taken = pitch == 1 ? (end - channel) / 4 * 4 : 0;
        if (taken) gather_transposed(route, x + channel, panel, panel_step, taken);
        channel += taken, panel += taken * panel_step;
        if (channel < end)
            gather_lanes(route, x + channel * pitch, pitch, panel, panel_step, end - channel);
        return;
    }
    while (channel < end) {
        int64_t offset = channel * pitch, taken = 1;
        int64_t room = sweep->extent - offset - route->highest;
        if (offset + route->lowest < 0 || room < 0) {
            gather_at_the_edge(route, x, offset, sweep->extent, (bits *)panel);
        } else if (channel + 4 <= end && room >= 3 * pitch) {
            taken = 4;
            if (step == 1) gather_vectors(route, x + offset, pitch, panel, panel_step, 4, 1);
            else gather_vectors(route, x + offset, pitch, panel, panel_step, 4, 2);
        } else {
            if (step == 1) gather_vectors(route, x + offset, pitch, panel, panel_step, 1, 1);
            else gather_vectors(route, x + offset, pitch, panel, panel_step, 1, 2);
        }
        channel += taken, panel += taken * panel_step;
    }
}
