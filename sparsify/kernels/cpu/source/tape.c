/* Plays a run of layers that was planned beforehand. The types mirror abi.py. */

enum { CONVOLVE, WINOGRAD, MAX_POOL_PLANES, DEPTHWISE };

typedef struct {
    int64_t buffer, offset; /* no operand where `buffer` is negative */
} Place;

typedef struct {
    int64_t function;
    const void *weights;
    const Sweep *sweep;
    Place x, residual, out;
    int64_t residual_pitch, is_small;
} Step;

static float *find(float *const *buffers, Place place) {
    return place.buffer < 0 ? NULL : buffers[place.buffer] + place.offset;
}

static bool play_step(const Step *step, float *const *buffers, int64_t threads) {
    float *x = find(buffers, step->x), *residual = find(buffers, step->residual);
    float *out = find(buffers, step->out);
    if (step->function == MAX_POOL_PLANES) return max_pool_planes(step->sweep, x, out, threads);
    int64_t pitch = step->residual_pitch;
    if (step->function == DEPTHWISE)
        return depthwise(step->weights, step->sweep, x, residual, pitch, out, threads);
    if (step->function == WINOGRAD)
        return winograd(step->weights, step->sweep, x, residual, pitch, out, threads);
    return convolve(step->weights, step->sweep, x, residual, pitch, out, threads);
}

EXPORT bool play(const Step *steps, int64_t count, float *const *buffers, int64_t threads) {
    for (const Step *step = steps; step < steps + count; step++)
        if (!play_step(step, buffers, step->is_small ? 1 : threads)) return false;
    return true;
}
