/* Shares numbered tasks among the threads of torch's own pool. */

typedef void (*RangeFunction)(int64_t begin, int64_t end, void *context);
typedef int32_t (*ParallelFor)(int64_t begin, int64_t end, int64_t grain, RangeFunction, void *);

extern ParallelFor parallel_for;

/* Its owner takes tasks from the front and helpers from the back, so they work far apart. */
typedef struct {
    _Alignas(CACHE_LINE) int64_t left;
    int64_t front, back;
} Share;

typedef struct Worker Worker;

typedef struct {
    void (*work)(const void *job, Worker *);
    const void *job;
    Share *shares;
    int64_t size;
    int64_t kept; /* tasks of each share that helpers leave to its owner */
} Team;

struct Worker {
    const Team *team;
    int64_t first_share, own_shares, shares_done;
};

/* A worker empties its own shares, and then helps slower workers. */
static bool next_task(Worker *worker, int64_t *task) {
    const Team *team = worker->team;
    for (; worker->shares_done < team->size; worker->shares_done++) {
        Share *share = &team->shares[(worker->first_share + worker->shares_done) % team->size];
        bool is_own = worker->shares_done < worker->own_shares;
        if (__atomic_load_n(&share->left, __ATOMIC_RELAXED) <= (is_own ? 0 : team->kept)) continue;
        if (__atomic_fetch_sub(&share->left, 1, __ATOMIC_RELAXED) <= 0) continue;
        *task = is_own ? share->front++ : __atomic_sub_fetch(&share->back, 1, __ATOMIC_RELAXED);
        return true;
    }
    return false;
}

static void start_worker(int64_t begin, int64_t end, void *context) {
    Worker worker = {context, begin, end - begin, 0};
    worker.team->work(worker.team->job, &worker);
}

/* With `helps_late`, only a worker that is far behind gets help, since moving its data is dear.
 * False if tasks are left over, because a worker could not allocate its scratch memory. */
static bool run_tasks(void (*work)(const void *, Worker *), const void *job, int64_t tasks,
                      int64_t threads, bool helps_late) {
    int64_t size = parallel_for ? most(1, least(threads, tasks)) : 1;
    Share shares[size];
    for (int64_t i = 0; i < size; i++) {
        int64_t front = tasks * i / size, back = tasks * (i + 1) / size;
        shares[i] = (Share){back - front, front, back};
    }
    Team team = {work, job, shares, size, helps_late ? ceil_div(tasks, 4 * size) : 0};
    if (size == 1 || parallel_for(0, size, 1, start_worker, &team)) start_worker(0, size, &team);
    for (int64_t i = 0; i < size; i++)
        if (shares[i].left > 0) return false;
    return true;
}
