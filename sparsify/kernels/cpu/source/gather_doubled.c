/* Fills a panel from images that are read at twice their size: upsampled, or a pixel shuffle.
 *
 * Each pixel stands for two by two *phases*, which are the same element or lie at fixed distances.
 * The sweep counts half elements, so its routes are planned like any other.
 */

#define ZIPPED(i) (i) / 2 + (i) % 2 * LANES
#define ZIPPED_LANES(part) FOUR(ZIPPED, 4 * part)

/* Half a vector from each, in turn. Reads a whole one of floats. */
INLINE bits load_zipped(const void *even, const void *odd, const bool is_byte) {
    if (!is_byte) return (bits)SHUFFLE(bits, load(even), load(odd), EACH_PART(ZIPPED_LANES));
    return (bits)(widened_to_shorts(even) | widened_to_shorts(odd) << 8);
}

INLINE void gather_zipped(const Route *route, const Doubled *doubled, int64_t channel, int64_t end,
                          bits *panel, int64_t panel_step, Format format, const bool is_byte) {
    const Sweep *sweep = &doubled->sweep;
    const Zeros zeros = is_byte ? zeros_for(format) : (Zeros){0};
    const int size = is_byte ? 1 : sizeof(float), lanes = sizeof(vec) / size;
    const int64_t pitch = sweep->channel_step, odd = doubled->odd_column;
    const uint8_t *x = doubled->x;
    for (int64_t i = 0; i < route->count; i++) {
        const int64_t half = route->pieces[i].from, parity = half & 1;
        const int64_t first = (half >> 1) + parity * odd, second = (half >> 1) + (parity ? 1 : odd);
        const int64_t lowest = least(first, second), room = sweep->extent - most(first, second) - lanes;
        const bits mask = route->masks[i];
        const bool leads = i < route->leading;
        bits *to = panel + route->pieces[i].to;
        for (int64_t at = channel * pitch; at < end * pitch; at += pitch, to += panel_step) {
            bits read;
            if (__builtin_expect(at + lowest >= 0 && at <= room, 1)) {
                read = load_zipped(x + (at + first) * size, x + (at + second) * size, is_byte);
            } else {
                vec spare[2] = {0};
                read = load_zipped(within(x, at + first, lanes, sweep->extent, spare, size),
                                   within(x, at + second, lanes, sweep->extent, spare + 1, size),
                                   is_byte);
            }
            read = mask & (read ^ (bits)zeros.zero);
            *to = (leads ? (bits)zeros.padding : *to) ^ (is_byte ? (bits)dealt((bytes)read) : read);
        }
    }
}

/* The channels count from the doubled ones' first. */
NOINLINE void gather_doubled(const Route *route, const Doubled *doubled, int64_t channel,
                             int64_t end, vec *panel, int64_t panel_step, Format format) {
    bits *to = (bits *)panel;
    if (format.is_byte) gather_zipped(route, doubled, channel, end, to, panel_step, format, true);
    else gather_zipped(route, doubled, channel, end, to, panel_step, format, false);
}
