/* Runs a depthwise convolution or a max-pool in bytes where it can, and otherwise in floats. */

/* `out` and `residual` are channel-major. */
EXPORT bool depthwise(const DepthwiseWeights *weights, const Sweep *sweep, const void *x,
                      const void *residual, int64_t residual_pitch, void *out, int64_t threads) {
    Depthwise job = {weights, sweep, x, residual, residual_pitch, out};
    job.sink = sink_for(&weights->epilogue, false, out, sweep->out_pitch, residual, residual_pitch);
    job.pixels = sweep->batch * sweep->y.out_size * sweep->x.out_size;
    job.filters = sweep->channels * weights->multiplier;
    /* A row that two bands share is computed twice. */
    bool has_bands = sweep->out_bands.gap || sweep->residual_gap ||
                     sweep->out_bands.pixels >= FEWEST_ROWS * sweep->x.out_size;
    job.band_pixels = has_bands ? sweep->out_bands.pixels : job.pixels;
    int64_t bands = has_bands ? band_count(sweep->out_bands, job.pixels, threads) : 1;
    job.most_filters = ceil_div(job.filters, ceil_div(threads, bands));
    return (stays_in_bytes(&job) ? depthwise_in_bytes : depthwise_in_floats)(&job, bands, threads);
}
