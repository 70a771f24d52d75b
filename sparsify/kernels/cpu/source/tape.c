/* Plays steps that were planned beforehand. The types mirror abi.py. */

/* In the order of STEP_FUNCTIONS in abi.py. */
enum { CONVOLVE, WINOGRAD, DEPTHWISE, RESAMPLE, POINTWISE, REDUCE, ATTEND, STRIPS };
enum { ABSENT = -1, OWN = -2 }; /* in place of a buffer: nothing, and the thread's own memory */

typedef struct {
    int64_t buffer, offset; /* in bytes */
} Place;

typedef struct {
    int64_t function;
    const void *plan;
    const Sweep *sweep;
    const Place *places; /* the output is first */
    int64_t operands, residual_pitch, is_small;
    Prologue prologue; /* its pointers are the fourth and fifth operands */
    const Doubled *doubled; /* its pointer is the sixth */
    int64_t clock;     /* which of a profile's it adds to */
} Step;

/* A few steps on one strip of pixels after another. What they pass on stays in a core's cache. */
typedef struct {
    const Step *steps; /* strip by strip */
    int64_t strips, length, own_floats;
} Strips;

typedef struct {
    char *const *buffers;
    char *own;
    int64_t *clocks; /* nanoseconds; NULL unless this is a profile */
    int64_t sharers; /* threads that add to the clocks side by side */
} Stage;

typedef struct {
    const Strips *plan;
    Stage stage;
    bool *has_failed;
} Stripping;

static bool play_steps(const Step *steps, int64_t count, Stage stage, int64_t threads);

static void strip_tasks(const void *context, Worker *worker) {
    const Stripping *job = context;
    const Strips *plan = job->plan;
    Stage stage = job->stage;
    stage.own += worker->first_share * plan->own_floats * sizeof(float);
    for (int64_t task; next_task(worker, &task);)
        if (!play_steps(plan->steps + task * plan->length, plan->length, stage, 1))
            __atomic_store_n(job->has_failed, true, __ATOMIC_RELAXED);
}

static bool play_step(const Step *step, Stage stage, int64_t threads) {
    void *at[MOST_SLOTS];
    for (int64_t i = 0; i < step->operands; i++) {
        const Place place = step->places[i];
        at[i] = place.buffer == ABSENT ? NULL
                : (place.buffer == OWN ? stage.own : stage.buffers[place.buffer]) + place.offset;
    }
    const void *plan = step->plan;
    const Sweep *sweep = step->sweep;
    const int64_t pitch = step->residual_pitch;
    switch (step->function) {
    case CONVOLVE: {
        Prologue prologue = step->prologue;
        prologue.scale = at[3], prologue.shift = at[4];
        Doubled doubled;
        if (at[5]) doubled = *step->doubled, doubled.x = at[5];
        return convolve_after(at[3] ? &prologue : NULL, at[5] ? &doubled : NULL, plan, sweep, at[1],
                              at[2], pitch, at[0], threads);
    }
    case WINOGRAD: return winograd(plan, sweep, at[1], at[2], pitch, at[0], threads);
    case DEPTHWISE: return depthwise(plan, sweep, at[1], at[2], pitch, at[0], threads);
    case RESAMPLE: return resample(plan, sweep, at[1], at[0], threads);
    case POINTWISE: return pointwise(plan, at, threads);
    case REDUCE: return reduce(plan, at, threads);
    case ATTEND: return attend(plan, at, threads);
    default: {
        bool has_failed = false;
        const int64_t strips = ((const Strips *)plan)->strips;
        Stage inner = {stage.buffers, at[0], stage.clocks, least(threads, strips)};
        Stripping job = {plan, inner, &has_failed};
        return run_tasks(strip_tasks, &job, strips, threads, false) && !has_failed;
    }
    }
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (int64_t)1000000000 + now.tv_nsec;
}

static bool play_steps(const Step *steps, int64_t count, Stage stage, int64_t threads) {
    for (const Step *step = steps; step < steps + count; step++) {
        const int64_t start = stage.clocks ? nanoseconds() : 0;
        if (!play_step(step, stage, step->is_small ? 1 : threads)) return false;
        if (!stage.clocks || step->function == STRIPS) continue;
        const int64_t spent = (nanoseconds() - start) / stage.sharers;
        __atomic_fetch_add(&stage.clocks[step->clock], spent, __ATOMIC_RELAXED);
    }
    return true;
}

EXPORT bool play(const Step *steps, int64_t count, char *const *buffers, int64_t *clocks,
                 int64_t threads) {
    return play_steps(steps, count, (Stage){buffers, NULL, clocks, 1}, threads);
}
