/* Finishes rows of sums where 8 bits are involved: in the layer, its residual or its output. */

/* Mirrors abi.py. Without `scales`, the sums are floats that hold their bias already. */
typedef struct {
    Activation activation;
    int64_t adds_last; /* the residual comes after the activation */
    const float *scales, *shifts;
    Format input, residual, output;
} Epilogue;

INLINE bool needs_sink(const Epilogue *epilogue) {
    return epilogue->scales || epilogue->residual.is_byte || epilogue->output.is_byte;
}

/* Pointers are to the first pixel of filter 0, and pitches count bytes. */
typedef struct {
    Epilogue epilogue;
    bool has_integers; /* for sums */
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

/* The two indices count elements from the start of a channel. */
INLINE Sink sink_for(const Epilogue *epilogue, int64_t filter, void *out, int64_t out_pitch,
                     int64_t at, const void *residual, int64_t residual_pitch, int64_t residual_at) {
    Sink sink = {*epilogue, .out = element(out, filter * out_pitch + at, epilogue->output),
                 .residual_pitch = residual_pitch * size_of(epilogue->residual),
                 .out_pitch = out_pitch * size_of(epilogue->output)};
    if (residual)
        sink.residual = element(residual, filter * residual_pitch + residual_at, epilogue->residual);
    if (epilogue->scales) sink.epilogue.scales += filter, sink.epilogue.shifts += filter;
    return sink;
}

INLINE vec load_sum(const float *from, bool is_integer) {
    return is_integer ? __builtin_convertvector((bits)load(from), vec) : load(from);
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
        const int64_t filter = rows.filters ? rows.filters[n] : n;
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
        const uint8_t *from = sink->residual + (rows.filters ? rows.filters[n] : n) * sink->residual_pitch;
        for (int64_t i = 0; i < rows.pixels; i += LANES) {
            const vec steps = load_steps(element(from, i, format), rows.pixels - i, format);
            store(rows.sums + i, load(rows.sums + i) + steps * scale);
        }
    }
}

/* In one pass: any scale and shift, a residual of bytes, a clamp, and the rounding. */
INLINE void quantise_rows(const Sink *shared, Rows rows, const bool has_integers, const bool adds) {
    const Sink sink = *shared;
    const Epilogue *e = &sink.epilogue;
    const float inverse = 1 / e->output.scale;
    const Bounds bounds = bounds_of(e->activation);
    const vec high = at_most(at_least(bounds.high * inverse, -e->output.zero), 255 - e->output.zero);
    const vec least_steps = lowered(bounds.low * inverse, high);
    const bytes flip = splat_byte(e->output.flip), low = narrowed(
        (vec[]){least_steps, least_steps, least_steps, least_steps}, e->output.zero, (bytes){0});
    const vec residual_scale = splat(e->residual.scale * inverse);
#define QUANTISE(to, sums, addend)                                                               \
    {                                                                                            \
        vec y[4];                                                                                \
        EACH_OF(4) {                                                                             \
            y[i] = load_sum((sums) + i * LANES, has_integers) * scale + shift;                   \
            if (adds)                                                                            \
                y[i] += steps_of(widened((addend) + i * LANES), e->residual) * residual_scale;   \
            y[i] = lowered(y[i], high);                                                          \
        }                                                                                        \
        *(unaligned_bytes *)(to) = narrowed(y, e->output.zero, low) ^ flip;                      \
    }
    const int64_t last = rows.pixels - BYTE_LANES;
    for (int64_t n = 0; n < rows.count; n++, rows.sums += rows.step) {
        const int64_t filter = rows.filters ? rows.filters[n] : n;
        const vec scale = splat(e->scales ? e->scales[filter] : 1) * inverse;
        const vec shift = splat(e->scales ? e->shifts[filter] : 0) * inverse;
        const uint8_t *residual = adds ? sink.residual + filter * sink.residual_pitch : NULL;
        uint8_t *out = sink.out + filter * sink.out_pitch;
        if (__builtin_expect(last >= 0, 1)) {
            for (int64_t next = 0; next < rows.pixels; next += BYTE_LANES) {
                const int64_t at = least(next, last); /* the last overlaps the one before */
                QUANTISE(out + at, rows.sums + at, residual + at)
            }
            continue;
        }
        vec sums[4] = {0};
        uint8_t spare[BYTE_LANES] = {0};
        EACH_OF(4) if (i * LANES < rows.pixels) sums[i] = load(rows.sums + i * LANES);
        if (adds) copy_few(spare, residual, rows.pixels);
        QUANTISE(spare, (const float *)sums, spare)
        copy_few(out, spare, rows.pixels);
    }
#undef QUANTISE
}

NOINLINE void write_bytes(const Sink *sink, Rows rows) {
    if (sink->has_integers && sink->residual) quantise_rows(sink, rows, true, true);
    else if (sink->has_integers) quantise_rows(sink, rows, true, false);
    else if (sink->residual) quantise_rows(sink, rows, false, true);
    else quantise_rows(sink, rows, false, false);
}

/* Writes each row's pixels and no more, and spoils the sums. */
NOINLINE void finish_rows(const Sink *sink, Rows rows) {
    const Epilogue *e = &sink->epilogue;
    const bool adds_bytes = e->output.is_byte && e->residual.is_byte;
    if (e->output.is_byte && is_clamp(e->activation) &&
        (!sink->residual || (adds_bytes && !e->adds_last)))
        return write_bytes(sink, rows);

    if (e->scales) scale_rows(sink, rows);
    if (sink->residual && !e->adds_last) add_rows(sink, rows);
    const int64_t floats = whole_vectors(rows.pixels), together = floats == rows.step ? rows.count : 1;
    for (int64_t n = 0; e->activation.code != IDENTITY && n < rows.count; n += together) {
        unaligned_vec *sums = (unaligned_vec *)(rows.sums + n * rows.step);
        activate(sums, sums, together * floats / LANES, e->activation);
    }
    if (sink->residual && e->adds_last && !adds_bytes) add_rows(sink, rows);
    if (e->output.is_byte) {
        const Sink rest = {{.residual = e->residual, .output = e->output}, false,
                           e->adds_last && adds_bytes ? sink->residual : NULL,
                           sink->out, sink->residual_pitch, sink->out_pitch};
        return write_bytes(&rest, rows);
    }
    for (int64_t n = 0; n < rows.count; n++, rows.sums += rows.step)
        memcpy(sink->out + (rows.filters ? rows.filters[n] : n) * sink->out_pitch, rows.sums,
               rows.pixels * sizeof(float));
}
