/* Each channel's pixels, cut into a band for each thread. Mirrors abi.py; bands.py says why. */

/* Band i starts `i * gap` elements later than it would in an unbroken channel. */
typedef struct {
    int64_t pixels, gap;
} Bands;

INLINE int64_t banded(Bands bands, int64_t pixel) {
    return bands.gap ? pixel + pixel / bands.pixels * bands.gap : pixel;
}

/* How many of `count` pixels lie in the band of the first. */
INLINE int64_t unbroken(Bands bands, int64_t first, int64_t count) {
    return bands.gap ? least(count, bands.pixels - first % bands.pixels) : count;
}

/* Counts the empty bands of threads that are left over, so that each share of tasks is one band. */
INLINE int64_t band_count(Bands bands, int64_t pixels, int64_t threads) {
    return pixels > bands.pixels ? most(ceil_div(pixels, bands.pixels), threads) : 1;
}

/* Consecutive pixels of a channel: in place, or in `spare` if they cross into another band. */
INLINE const void *read_pixels(const void *channel, Bands bands, int64_t first, int64_t count,
                               void *spare, Format format) {
    if (unbroken(bands, first, count) == count) return element(channel, banded(bands, first), format);
    for (int64_t i = 0, length; i < count; i += length) {
        length = unbroken(bands, first + i, count - i);
        memcpy(element(spare, i, format), element(channel, banded(bands, first + i), format),
               length * size_of(format));
    }
    return spare;
}

static void write_pixels(void *channel, Bands bands, int64_t first, int64_t count, const void *from,
                         Format format) {
    for (int64_t i = 0, length; i < count; i += length) {
        length = unbroken(bands, first + i, count - i);
        memcpy(element(channel, banded(bands, first + i), format), element(from, i, format),
               length * size_of(format));
    }
}
