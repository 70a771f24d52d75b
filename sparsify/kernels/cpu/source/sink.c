/* Finishes rows of sums where 8 bits are involved: in the layer, its residual or its output. */

/* Mirrors abi.py. Without `scales`, the sums are floats that hold their bias already. */
typedef struct {
    Activation activation;
    int64_t adds_last; /* the residual comes after the activation */
    const float *scales, *shifts;
    Format input, residual, output;
    int32_t is_bounded; /* no result is 2^31 steps of the output from zero */
} Epilogue;

INLINE bool needs_sink(const Epilogue *epilogue) {
    return epilogue->scales || epilogue->residual.is_byte || epilogue->output.is_byte;
}

/* What the last pass does, in steps of the output. */
typedef struct {
    float inverse, high, residual_scale, residual_shift;
    int32_t low; /* as a byte */
    bool has_integers, scales, adds;
    bool is_plain; /* all that is left after the sums is to saturate, as after most ReLUs */
} Rounding;

/* Pointers are to the first pixel of filter 0, and pitches count bytes. */
typedef struct {
    Epilogue epilogue;
    bool has_integers; /* for sums */
    bool is_one_pass;
    Rounding rounding;
    const uint8_t *residual;
    uint8_t *out;
    int64_t residual_pitch, out_pitch;
} Sink;

/* Each has room for whole vectors. Without `filters`, they are those of the first `count`. */
typedef struct {
    float *sums;
    int64_t step, count, pixels;
    const int64_t *filters;
} Rows;

INLINE int64_t filter_of(Rows rows, int64_t n) { return rows.filters ? rows.filters[n] : n; }

static void plan_rounding(Sink *sink) {
    const Epilogue *e = &sink->epilogue;
    const bool adds_bytes = sink->residual && e->residual.is_byte;
    const bool is_all = is_clamp(e->activation) && (!sink->residual || (adds_bytes && !e->adds_last));
    const float inverse = 1 / e->output.scale, zero = e->output.zero;
    const Bounds bounds = bounds_of(is_all ? e->activation : (Activation){IDENTITY});
    const float high = rounded(at_most(at_least(bounds.high * inverse, -zero), 255 - zero))[0];
    const int32_t low = rounded(at_most(at_least(bounds.low * inverse, -zero), high))[0] + zero;
    const bool adds = adds_bytes && (is_all || e->adds_last);
    const float scale = adds ? e->residual.scale * inverse : 0;
    const bool is_plain = is_all && e->is_bounded && !low && high == 255 && !e->output.flip &&
                          !(adds && e->residual.flip);
    sink->is_one_pass = is_all;
    sink->rounding = (Rounding){inverse, high, scale, -e->residual.zero * scale, low,
                                is_all && sink->has_integers, is_all && e->scales, adds, is_plain};
}

/* The pitches count elements. */
static Sink sink_for(const Epilogue *epilogue, bool has_integers, void *out, int64_t out_pitch,
                     const void *residual, int64_t residual_pitch) {
    Sink sink = {*epilogue, has_integers, .residual = residual, .out = out,
                 .residual_pitch = residual_pitch * size_of(epilogue->residual),
                 .out_pitch = out_pitch * size_of(epilogue->output)};
    if (epilogue->output.is_byte) plan_rounding(&sink);
    return sink;
}

/* From a filter and a pixel on. The residual's bands may have other gaps. */
INLINE Sink sink_from(const Sink *whole, int64_t filter, const Sweep *sweep, int64_t pixel) {
    Sink sink = *whole;
    Epilogue *e = &sink.epilogue;
    const Bands bands = {sweep->out_bands.pixels, sweep->residual_gap};
    sink.out = element(sink.out + filter * sink.out_pitch, banded(sweep->out_bands, pixel), e->output);
    if (sink.residual)
        sink.residual =
            element(sink.residual + filter * sink.residual_pitch, banded(bands, pixel), e->residual);
    if (e->scales) e->scales += filter, e->shifts += filter;
    return sink;
}

INLINE vec load_sum(const float *from, bool is_integer) {
    return is_integer ? as_floats((bits)load(from)) : load(from);
}

/* Reads `count` elements and no more. */
INLINE vec load_steps(const void *from, int64_t count, Format format) {
    vec spare = {0};
    if (__builtin_expect(count < LANES, 0)) from = memcpy(&spare, from, count * size_of(format));
    return format.is_byte ? steps_of(widened(from), format) : load(from);
}

static void scale_rows(const Sink *sink, Rows rows) {
    const bool has_integers = sink->has_integers;
    for (int64_t n = 0; n < rows.count; n++, rows.sums += rows.step) {
        const int64_t filter = filter_of(rows, n);
        const vec scale = splat(sink->epilogue.scales[filter]);
        const vec shift = splat(sink->epilogue.shifts[filter]);
        _Pragma("GCC unroll 4") for (int64_t i = 0; i < rows.pixels; i += LANES)
            store(rows.sums + i, load_sum(rows.sums + i, has_integers) * scale + shift);
    }
}

static void add_rows(const Sink *sink, Rows rows) {
    const Format format = sink->epilogue.residual;
    const float scale = format.is_byte ? format.scale : 1;
    for (int64_t n = 0; n < rows.count; n++, rows.sums += rows.step) {
        const uint8_t *from = sink->residual + filter_of(rows, n) * sink->residual_pitch;
        for (int64_t i = 0; i < rows.pixels; i += LANES) {
            const vec steps = load_steps(element(from, i, format), rows.pixels - i, format);
            store(rows.sums + i, load(rows.sums + i) + steps * scale);
        }
    }
}

/* Of one filter, in steps of the output. */
typedef struct {
    vec scale, shift;
} Scaling;

INLINE Scaling scaling_for(const Sink *sink, int64_t filter, bool scales) {
    const Rounding *r = &sink->rounding;
    return (Scaling){splat(scales ? sink->epilogue.scales[filter] : 1) * r->inverse,
                     splat(scales ? sink->epilogue.shifts[filter] : 0) * r->inverse + r->residual_shift};
}

/* Four vectors at once, an operation at a time: a scale and shift, a residual, a clamp, rounding. */
INLINE bytes quantised(const Sink *sink, Scaling scaling, const unaligned_vec *sums,
                       const uint8_t *residual, const bool has_integers, const bool adds,
                       const bool is_plain) {
    const Rounding *r = &sink->rounding;
    const Format output = is_plain ? FLOATS : sink->epilogue.output;
    const int32_t flip = is_plain ? 0 : sink->epilogue.residual.flip;
    vec y[4], z[4];
    EACH_OF(4) y[i] = opaque(load_sum((const float *)(sums + i), has_integers));
    EACH_OF(4 * adds) z[i] = opaque(as_floats(widened(residual + i * LANES) ^ flip));
    EACH_OF(4) y[i] = opaque(y[i] * scaling.scale + scaling.shift);
    EACH_OF(4 * adds) y[i] = opaque(y[i] + z[i] * r->residual_scale);
    EACH_OF(4 * !is_plain) y[i] = at_most(y[i], r->high);
    return narrowed(y, output.zero, r->low, !is_plain) ^ (uint8_t)output.flip;
}

INLINE void quantise_rows(const Sink *shared, Rows rows, const bool has_integers, const bool adds,
                          const bool is_plain) {
    const Sink sink = *shared;
    const int64_t last = rows.pixels - BYTE_LANES;
    for (int64_t n = 0; n < rows.count; n++, rows.sums += rows.step) {
        const int64_t filter = filter_of(rows, n);
        const Scaling scaling = scaling_for(&sink, filter, is_plain || sink.rounding.scales);
        const uint8_t *residual = adds ? sink.residual + filter * sink.residual_pitch : NULL;
        uint8_t *out = sink.out + filter * sink.out_pitch;
        if (__builtin_expect(last >= 0, 1)) {
            for (int64_t next = 0; next < rows.pixels; next += BYTE_LANES) {
                const int64_t at = least(next, last); /* the last overlaps the one before */
                *(unaligned_bytes *)(out + at) =
                    quantised(&sink, scaling, (const unaligned_vec *)(rows.sums + at),
                              adds ? residual + at : NULL, has_integers, adds, is_plain);
            }
            continue;
        }
        vec sums[4] = {0};
        bytes spare = {0};
        EACH_OF(4) if (i * LANES < rows.pixels) sums[i] = load(rows.sums + i * LANES);
        if (adds) copy_few((uint8_t *)&spare, residual, rows.pixels);
        spare = quantised(&sink, scaling, sums, (uint8_t *)&spare, has_integers, adds, is_plain);
        copy_few(out, (uint8_t *)&spare, rows.pixels);
    }
}

/* For a plain rounding of sums that are still in their registers. The last four may overlap others. */
INLINE void quantise_sums(const Sink *sink, int64_t filter, const words *sums, const bool adds,
                          const int vectors) {
    const Scaling scaling = scaling_for(sink, filter, true);
    uint8_t *out = sink->out + filter * sink->out_pitch;
    const uint8_t *residual = adds ? sink->residual + filter * sink->residual_pitch : NULL;
#define FOUR_FROM(v)                                                                             \
    *(unaligned_bytes *)(out + (v) * LANES) =                                                    \
        quantised(sink, scaling, (const unaligned_vec *)sums + (v),                              \
                  adds ? residual + (v) * LANES : NULL, true, adds, true)
    EACH_OF(vectors / 4) FOUR_FROM(4 * i);
    if (vectors > 4 && vectors % 4) FOUR_FROM(vectors - 4);
#undef FOUR_FROM
}

NOINLINE void write_bytes(const Sink *sink, Rows rows) {
    const Rounding *r = &sink->rounding;
    UNROLLED for (int kind = 0; kind < 8; kind++)
        if (kind == r->has_integers + 2 * r->adds + 4 * r->is_plain)
            quantise_rows(sink, rows, kind & 1, kind & 2, kind & 4);
}

/* Writes each row's pixels and no more, and spoils the sums. */
NOINLINE void finish_rows(const Sink *sink, Rows rows) {
    const Epilogue *e = &sink->epilogue;
    if (sink->is_one_pass) return write_bytes(sink, rows);
    if (e->scales) scale_rows(sink, rows);
    if (sink->residual && !e->adds_last) add_rows(sink, rows);
    const int64_t floats = whole_vectors(rows.pixels), together = floats == rows.step ? rows.count : 1;
    for (int64_t n = 0; e->activation.code != IDENTITY && n < rows.count; n += together) {
        unaligned_vec *sums = (unaligned_vec *)(rows.sums + n * rows.step);
        activate(sums, sums, together * floats / LANES, e->activation);
    }
    if (sink->residual && e->adds_last && !sink->rounding.adds) add_rows(sink, rows);
    if (e->output.is_byte) return write_bytes(sink, rows);
    for (int64_t n = 0; n < rows.count; n++, rows.sums += rows.step)
        memcpy(sink->out + filter_of(rows, n) * sink->out_pitch, rows.sums,
               rows.pixels * sizeof(float));
}
