/* Nested loops over strided operands: outer axes, then rows, then columns. Mirrors abi.py. */

#define MOST_AXES 6

typedef struct {
    int64_t steps[MOST_AXES], row_step, column_step;
    int64_t gap;    /* between its bands of columns */
    int64_t extent; /* how far loads may reach */
    Format format;  /* only pointwise loops take bytes */
} Operand;

typedef struct {
    int64_t axes, sizes[MOST_AXES], rows, columns;
    int64_t band, block_rows, block_columns, blocks_in_task;
    int64_t may_overshoot;   /* the output's rows have room for whole vectors */
    const Operand *operands; /* the output is first */
} Loop;

/* Some rows by some columns, in one band. */
typedef struct {
    int64_t band, index[MOST_AXES], row, column;
    int64_t rows, columns;
} Block;

static int64_t block_count(const Loop *loop) {
    int64_t count = ceil_div(loop->columns, loop->band) * ceil_div(loop->rows, loop->block_rows) *
                    ceil_div(loop->band, loop->block_columns);
    for (int64_t a = 0; a < loop->axes; a++) count *= loop->sizes[a];
    return count;
}

/* The last band may be short, and then some of its blocks have no columns. */
INLINE void measure_block(const Loop *loop, Block *block) {
    int64_t width = least(loop->band, loop->columns - block->band * loop->band);
    block->rows = least(loop->block_rows, loop->rows - block->row);
    block->columns = least(loop->block_columns, width - block->column);
}

static Block block_at(const Loop *loop, int64_t number) {
    int64_t across = ceil_div(loop->band, loop->block_columns);
    int64_t down = ceil_div(loop->rows, loop->block_rows);
    Block block = {.column = number % across * loop->block_columns,
                   .row = number / across % down * loop->block_rows};
    number /= across * down;
    for (int64_t a = loop->axes - 1; a >= 0; number /= loop->sizes[a--])
        block.index[a] = number % loop->sizes[a];
    block.band = number;
    measure_block(loop, &block);
    return block;
}

INLINE void next_block(const Loop *loop, Block *block) {
    if ((block->column += loop->block_columns) >= loop->band) {
        block->column = 0;
        if ((block->row += loop->block_rows) >= loop->rows) {
            block->row = 0;
            int64_t a = loop->axes - 1;
            for (; a >= 0 && ++block->index[a] == loop->sizes[a]; a--) block->index[a] = 0;
            block->band += a < 0;
        }
    }
    measure_block(loop, block);
}

INLINE int64_t block_offset(const Loop *loop, const Block *block, const Operand *operand) {
    int64_t offset = block->row * operand->row_step + block->band * operand->gap +
                     (block->band * loop->band + block->column) * operand->column_step;
    for (int64_t a = 0; a < loop->axes; a++) offset += block->index[a] * operand->steps[a];
    return offset;
}

typedef void BlockFunction(const void *plan, const Block *, void *const *operands, void *memory);

typedef struct {
    const Loop *loop;
    BlockFunction *function;
    const void *plan;
    void *const *operands;
    int64_t blocks, bytes;
} Looping;

static void loop_tasks(const void *context, Worker *worker) {
    const Looping *job = context;
    const Loop *loop = job->loop;
    void *memory = allocate(job->bytes);
    for (int64_t task; memory && next_task(worker, &task);) {
        int64_t first = task * loop->blocks_in_task;
        Block block = block_at(loop, first);
        for (int64_t n = least(loop->blocks_in_task, job->blocks - first); n--;) {
            if (block.columns > 0) job->function(job->plan, &block, job->operands, memory);
            next_block(loop, &block);
        }
    }
    free(memory);
}

/* Each thread gets `bytes` of memory to work in. */
static bool run_loop(const Loop *loop, BlockFunction *function, const void *plan,
                     void *const *operands, int64_t bytes, int64_t threads) {
    Looping job = {loop, function, plan, operands, block_count(loop), bytes};
    int64_t tasks = ceil_div(job.blocks, loop->blocks_in_task);
    return run_tasks(loop_tasks, &job, tasks, threads, loop->operands[0].gap);
}

/* The first `count` lanes, which may be all or none. The others hold anything. */
INLINE vec load_some(const float *from, int64_t count, const float *end) {
    if (__builtin_expect(end - from >= LANES, 1)) return load(from);
    vec x = {0};
    if (count > 0) memcpy(&x, from, least(count, LANES) * sizeof(float));
    return x;
}

INLINE void store_some(float *to, vec x, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) store(to, x);
    else if (count > 0) memcpy(to, &x, count * sizeof(float));
}
