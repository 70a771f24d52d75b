/* Shares numbered tasks among the threads of torch's own pool. */

typedef void (*RangeFunction)(int64_t begin, int64_t end, void *context);
typedef int32_t (*ParallelFor)(int64_t begin, int64_t end, int64_t grain, RangeFunction, void *);

static ParallelFor parallel_for;

EXPORT void use_pool(ParallelFor torch_parallel_for) { parallel_for = torch_parallel_for; }

typedef struct {
    _Alignas(CACHE_LINE) int64_t next;
    int64_t end;
} Share;

typedef struct Worker Worker;

typedef struct {
    void (*work)(const void *job, Worker *);
    const void *job;
    Share *shares;
    int64_t size;
} Team;

struct Worker {
    const Team *team;
    int64_t share, shares_emptied;
};

/* A worker takes neighbouring tasks from its own share, and then helps slower workers. */
static bool next_task(Worker *worker, int64_t *task) {
    const Team *team = worker->team;
    for (; worker->shares_emptied < team->size; worker->shares_emptied++) {
        Share *share = &team->shares[worker->share];
        if (__atomic_load_n(&share->next, __ATOMIC_RELAXED) < share->end) {
            *task = __atomic_fetch_add(&share->next, 1, __ATOMIC_RELAXED);
            if (*task < share->end) return true;
        }
        worker->share = (worker->share + 1) % team->size;
    }
    return false;
}

static void start_worker(int64_t begin, int64_t end, void *context) {
    (void)end;
    Worker worker = {context, begin, 0};
    worker.team->work(worker.team->job, &worker);
}

/* False if tasks are left over, because no worker could allocate its scratch memory. */
static bool run_tasks(void (*work)(const void *, Worker *), const void *job, int64_t tasks,
                      int64_t threads) {
    int64_t size = parallel_for ? most(1, least(threads, tasks)) : 1;
    Share shares[size];
    for (int64_t i = 0; i < size; i++)
        shares[i] = (Share){tasks * i / size, tasks * (i + 1) / size};
    Team team = {work, job, shares, size};
    if (size == 1 || parallel_for(0, size, 1, start_worker, &team)) start_worker(0, 1, &team);
    for (int64_t i = 0; i < size; i++)
        if (shares[i].next < shares[i].end) return false;
    return true;
}
