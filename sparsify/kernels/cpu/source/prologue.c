/* Fills the panel of a pointwise layer, which may scale, shift and clamp each channel as it reads. */

/* The last vector's spare lanes may hold anything, and a subnormal would slow every product. */
INLINE void copy_rows(const Prologue *prologue, int64_t channel, int64_t end, const float *from,
                      int64_t from_step, vec *panel, int64_t panel_step, int64_t vectors,
                      bits last) {
    const Prologue p = prologue ? *prologue : (Prologue){0};
    const vec low = splat(p.low), high = splat(p.high);
    for (; channel < end; channel++, from += from_step, panel += panel_step) {
        const vec scale = splat(prologue ? p.scale[channel * p.scale_step] : 1);
        const vec shift = splat(prologue ? p.shift[channel * p.shift_step] : 0);
#define FINISHED(x) (prologue ? lowered(raised((x) * scale + shift, low), high) : (x))
        _Pragma("GCC unroll 2") for (int64_t v = 0; v < vectors - 1; v++)
            panel[v] = FINISHED(load(from + v * LANES));
        panel[vectors - 1] = FINISHED((vec)(last & (bits)load(from + (vectors - 1) * LANES)));
#undef FINISHED
    }
}

NOINLINE void fill_panel(const Prologue *prologue, const Route *route, const Sweep *sweep,
                         const float *x, int64_t channel, int64_t end, vec *panel,
                         int64_t panel_step) {
    const int64_t pitch = sweep->channel_step, vectors = route->leading;
    int64_t straight = route->is_straight ? end : channel;
    while (straight > channel && (straight - 1) * pitch + route->highest > sweep->extent) straight--;
    if (straight > channel) {
        const float *from = x + channel * pitch + route->lowest;
        const bits last = route->masks[vectors - 1];
        if (prologue)
            copy_rows(prologue, channel, straight, from, pitch, panel, panel_step, vectors, last);
        else copy_rows(NULL, channel, straight, from, pitch, panel, panel_step, vectors, last);
        panel += (straight - channel) * panel_step;
    }
    if (straight == end) return;
    gather(route, sweep, x, straight, end, panel, panel_step);
    if (prologue)
        copy_rows(prologue, straight, end, (const float *)panel, panel_step * LANES, panel,
                  panel_step, vectors, ~(bits){0});
}
