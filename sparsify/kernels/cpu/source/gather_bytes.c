/* Fills a panel of bytes: a dealt row for each tap and channel, in that order, or their words.
 *
 * Padding is the byte that stands for zero. Each filter's sums start at what cancels that byte.
 */

#define MOST_BYTE_VECTORS 3 /* in a row */

typedef struct {
    bytes zero, padding; /* as the input has it, and as the panel does */
} Zeros;

INLINE Zeros zeros_for(Format format) {
    return (Zeros){splat_byte(format.zero ^ format.flip), splat_byte(format.zero ^ PANEL_FLIP)};
}

/* Every second byte, dealt. x86 packs them within each 128 bits, and one shuffle does the rest. */
#define PACKED(i) (i) % (LANES / 2) / 2 * 4 + (i) / (LANES / 2) * 2 + (i) % 2
#define DEALT_FROM_PACKED(part) \
    PACKED(part), PACKED(part + LANES / 4), PACKED(part + LANES / 2), PACKED(part + 3 * LANES / 4)
INLINE bytes load_dealt(const uint8_t *from, const int step) {
#ifdef __AVX2__
    if (step == 2) {
        bits x;
        const shorts low = (shorts)load_bytes(from), high = (shorts)load_bytes(from + BYTE_LANES);
        X86("vpackuswb", x, low & 255, high & 255);
        return (bytes)SHUFFLE(bits, x, x, EACH_PART(DEALT_FROM_PACKED));
    }
#endif
    return dealt(step == 1 ? load_bytes(from) : load_even_bytes(from));
}

INLINE void gather_byte_vectors(const Route *route, const uint8_t *x, int64_t channel_step,
                                bytes *panel, int64_t panel_step, Zeros zeros, const int channels,
                                const int step) {
    const Piece *pieces = route->pieces;
    const bits *masks = route->masks;
    const int64_t leading = route->leading, count = route->count;
#define GATHER(begin, end, before)                                                               \
    for (int64_t i = begin; i < end; i++) {                                                      \
        const uint8_t *from = x + pieces[i].from;                                                \
        bytes *to = panel + pieces[i].to, mask = dealt((bytes)masks[i]);                         \
        UNROLLED for (int c = 0; c < channels; c++, from += channel_step, to += panel_step)      \
            *to = before ^ (mask & (load_dealt(from, step) ^ zeros.zero));                       \
    }
    GATHER(0, leading, zeros.padding)
    GATHER(leading, count, *to)
#undef GATHER
}

/* One channel: for any step, and for where a whole vector would reach outside the input. */
static void gather_byte_lanes(const Route *route, const uint8_t *x, int64_t offset, int64_t extent,
                              bytes *panel, Zeros zeros) {
    const int64_t step = route->step;
    uint8_t spare[2 * BYTE_LANES] = {0};
    for (int64_t i = 0; i < route->count; i++) {
        const int64_t from = offset + route->pieces[i].from;
        const bytes mask = (bytes)route->masks[i];
        bytes read, *to = panel + route->pieces[i].to;
        if (step == 1 || step == 2) {
            const uint8_t *near = within(x, from, step * BYTE_LANES, extent, spare, 1);
            read = step == 1 ? load_bytes(near) : load_even_bytes(near);
        } else {
            const uint8_t *wanted = (const uint8_t *)(route->masks + i);
            for (int lane = 0; lane < BYTE_LANES; lane++)
                if (wanted[lane]) spare[lane] = x[from + lane * step];
            read = load_bytes(spare);
        }
        *to = (i < route->leading ? zeros.padding : *to) ^ dealt(mask & (read ^ zeros.zero));
    }
}

NOINLINE void gather_bytes(const Route *route, const Sweep *sweep, const uint8_t *x, Format format,
                           int64_t channel, int64_t end, bytes *panel, int64_t panel_step) {
    const int64_t pitch = sweep->channel_step, step = route->step;
    const Zeros zeros = zeros_for(format);
    for (int64_t taken; channel < end; channel += taken, panel += taken * panel_step) {
        const int64_t offset = channel * pitch;
        const int64_t room = sweep->extent - offset - route->highest;
#define FITS(n) (channel + n <= end && room >= (n - 1) * pitch)
#define GATHER(n, step)                                                                          \
    gather_byte_vectors(route, x + offset, pitch, panel, panel_step, zeros, n, step), taken = n
#define TAKE(n) step == 1 ? (GATHER(n, 1)) : (GATHER(n, 2))
        if (offset + route->lowest < 0 || room < 0 || (step != 1 && step != 2))
            gather_byte_lanes(route, x, offset, sweep->extent, panel, zeros), taken = 1;
        else if (FITS(8)) TAKE(8);
        else if (FITS(4)) TAKE(4);
        else if (FITS(3)) TAKE(3); /* as in a stem */
        else TAKE(1);
#undef TAKE
#undef GATHER
#undef FITS
    }
}

/* Turns every four rows into one row of words, in the same place. */
NOINLINE void interleave_panel(bytes *panel, int64_t word_rows, int64_t width) {
    UNROLLED for (int n = 1; n <= MOST_BYTE_VECTORS; n++)
        for (int64_t r = 0; width == n && r < word_rows; r++, panel += 4 * n) {
            bytes x[4 * MOST_BYTE_VECTORS];
            EACH_OF(n)
                interleave(x + 4 * i, panel[i], panel[n + i], panel[2 * n + i], panel[3 * n + i]);
            EACH_OF(4 * n) panel[i] = x[i];
        }
}
