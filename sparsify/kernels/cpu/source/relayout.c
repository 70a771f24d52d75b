/* Copies into the channel-major layout: a gather whose panel is the output itself. */

#define RELAYOUT_VECTORS (CACHE_LINE / (int64_t)sizeof(vec))
#define RELAYOUT_CHANNELS 256

typedef struct {
    const Sweep *sweep;
    const float *x;
    vec *out;
    int64_t vectors;
} Relayout;

static void relayout_tasks(const void *context, Worker *worker) {
    const Relayout *job = context;
    const Sweep *sweep = job->sweep;
    Piece pieces[RELAYOUT_VECTORS];
    bits masks[RELAYOUT_VECTORS];
    Route route = {.pieces = pieces, .masks = masks};
    int64_t pitch = sweep->out_pitch / LANES;
    for (int64_t task; next_task(worker, &task);) {
        int64_t first = task * RELAYOUT_VECTORS;
        int64_t vectors = least(RELAYOUT_VECTORS, job->vectors - first);
        plan_route(&route, sweep, first * LANES, vectors, vectors, FLOATS);
        for (int64_t c = 0; c < sweep->channels; c += RELAYOUT_CHANNELS)
            gather(&route, sweep, job->x, c, least(c + RELAYOUT_CHANNELS, sweep->channels),
                   job->out + c * pitch + first, pitch);
    }
}

/* The sweep is one row of one image, with one tap. */
EXPORT bool relayout(const Sweep *sweep, const float *x, float *out, int64_t threads) {
    Relayout job = {sweep, x, (vec *)out, ceil_div(sweep->x.size, LANES)};
    return run_tasks(relayout_tasks, &job, ceil_div(job.vectors, RELAYOUT_VECTORS), threads, false);
}
