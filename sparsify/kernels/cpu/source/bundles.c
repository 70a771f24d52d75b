/* Turns rows of channel-major pixels into bundles, each one pixel of many channels, and back. */

#define BUNDLE_VECTORS 2
#define BUNDLE (BUNDLE_VECTORS * LANES)

/* Channels from `channels` on become zero. */
NOINLINE void read_bundles(vec *bundles, const float *rows, int64_t pitch, int64_t channels,
                           int64_t pixels) {
    float *to = (float *)bundles;
    if (channels < BUNDLE || pixels < 4) {
        for (int64_t i = 0; i < pixels; i++)
            for (int64_t c = 0; c < BUNDLE; c++)
                to[i * BUNDLE + c] = c < channels ? rows[c * pitch + i] : 0;
        return;
    }
    for (int c = 0; c < BUNDLE; c += 4, rows += 4 * pitch, to += 4)
        for (int64_t next = 0; next < pixels; next += 4) {
            int64_t i = least(next, pixels - 4); /* the last four overlap those before */
            quad block[4];
            UNROLLED for (int n = 0; n < 4; n++) memcpy(&block[n], rows + n * pitch + i, 16);
            transpose(block);
            UNROLLED for (int n = 0; n < 4; n++) *(quad *)(to + (i + n) * BUNDLE) = block[n];
        }
}

NOINLINE void write_bundles(const vec *bundles, float *rows, int64_t pitch, int64_t channels,
                            int64_t pixels) {
    const float *from = (const float *)bundles;
    if (channels < BUNDLE || pixels < 4) {
        for (int64_t c = 0; c < least(channels, BUNDLE); c++)
            for (int64_t i = 0; i < pixels; i++) rows[c * pitch + i] = from[i * BUNDLE + c];
        return;
    }
    for (int c = 0; c < BUNDLE; c += 4, rows += 4 * pitch, from += 4)
        for (int64_t next = 0; next < pixels; next += 4) {
            int64_t i = least(next, pixels - 4);
            quad block[4];
            UNROLLED for (int n = 0; n < 4; n++)
                block[n] = *(const quad *)(from + (i + n) * BUNDLE);
            transpose(block);
            UNROLLED for (int n = 0; n < 4; n++) memcpy(rows + n * pitch + i, &block[n], 16);
        }
}
