/* Sums, maxima, norms and softmax over a block's rows, or over its rows and columns.
 *
 * Columns are contiguous. Where they are kept, a block is at most one group of vectors wide.
 */

#define TERMS_AT_ONCE 128 /* longer sums go in two levels, which rounds less */

/* In the order of REDUCTION_CODES in abi.py. */
enum { SUM, MEAN, AMAX, STANDARDIZE, DIVIDE_BY_RMS, SOFTMAX, LOG_SOFTMAX };
enum { VALUES, LARGEST, SQUARES, DECAYS }; /* what is gathered, of each value less a centre */

typedef struct {
    Loop loop;
    int64_t reduction, spans_columns, keeps_rows;
    float eps;
} Reduction;

typedef struct {
    const float *x, *end;
    float *out;
    int64_t rows, columns, written, row_step, out_step;
    bool spans_columns;
} Region;

INLINE void load_group(const Region *region, const float *from, int64_t count, vec *x) {
    if (count >= GROUP * LANES) {
        EACH_OF(GROUP) x[i] = load(from + i * LANES);
    } else {
        EACH_OF(GROUP) x[i] = count > i * LANES ? load_some(from + i * LANES, count - i * LANES, region->end)
                                      : splat(0);
    }
}

INLINE void store_group(float *to, int64_t count, const vec *x) {
    EACH_OF(GROUP) store_some(to + i * LANES, x[i], count - i * LANES);
}

INLINE vec combined(vec a, vec b, const int kind) {
    if (kind == LARGEST) return larger(a, b);
    return a + b;
}

/* DECAYS also leaves them in the output. */
INLINE void accumulate_region(const Region *region, const vec *centre, vec *result, const int kind) {
    const vec nothing = splat(kind == LARGEST ? -__builtin_inff() : 0);
    vec x[GROUP], partial[GROUP];
    EACH_OF(GROUP) result[i] = partial[i] = nothing;
    for (int64_t r = 0, terms = 0; r < region->rows; r++)
        for (int64_t c = 0; c < region->columns; c += GROUP * LANES) {
            const int64_t count = region->columns - c;
            load_group(region, region->x + r * region->row_step + c, count, x);
            if (kind >= SQUARES) EACH_OF(GROUP) x[i] -= centre[i];
            if (kind == SQUARES) EACH_OF(GROUP) x[i] *= x[i];
            if (kind == DECAYS) {
                decay(x, GROUP);
                store_group(region->out + r * region->out_step + c, region->written - c, x);
            }
            if (count < GROUP * LANES)
                EACH_OF(GROUP) x[i] = choose(first_lanes(count - i * LANES), x[i], nothing);
            EACH_OF(GROUP) partial[i] = combined(partial[i], x[i], kind);
            if (kind != LARGEST && ++terms % TERMS_AT_ONCE == 0)
                EACH_OF(GROUP) result[i] += partial[i], partial[i] = nothing;
        }
    EACH_OF(GROUP) result[i] = combined(result[i], partial[i], kind);
    if (!region->spans_columns) return;
    vec all = result[0];
    for (int i = 1; i < GROUP; i++) all = combined(all, result[i], kind);
    vec whole = kind == LARGEST ? nothing : splat(total(all));
    for (int lane = 0; kind == LARGEST && lane < LANES; lane++)
        whole = larger(whole, splat(all[lane]));
    EACH_OF(GROUP) result[i] = whole;
}

NOINLINE void gather_statistic(const Region *shared, const vec *centre, vec *statistic, int kind) {
    const Region region = *shared;
    vec result[GROUP];
    UNROLLED for (int k = VALUES; k <= DECAYS; k++)
        if (kind == k) accumulate_region(&region, centre, result, k);
    EACH_OF(GROUP) statistic[i] = result[i];
}

/* out = (x - centre) * scale + shift. */
NOINLINE void rescale(const Region *shared, const vec *centre, const vec *scale, const vec *shift) {
    const Region region = *shared;
    vec x[GROUP];
    for (int64_t r = 0; r < region.rows; r++)
        for (int64_t c = 0; c < region.columns; c += GROUP * LANES) {
            load_group(&region, region.x + r * region.row_step + c, region.columns - c, x);
            EACH_OF(GROUP) x[i] = (x[i] - centre[i]) * scale[i] + shift[i];
            store_group(region.out + r * region.out_step + c, region.written - c, x);
        }
}

static void reduce_block(const void *context, const Block *block, void *const *operands,
                         void *unused) {
    const Reduction *plan = context;
    const Loop *loop = &plan->loop;
    const Operand *out = loop->operands, *in = out + 1;
    Region region = {
        .x = (float *)operands[1] + block_offset(loop, block, in),
        .end = (float *)operands[1] + in->extent,
        .out = (float *)operands[0] + block_offset(loop, block, out),
        .rows = block->rows,
        .columns = block->columns,
        .written = loop->may_overshoot ? whole_vectors(block->columns) : block->columns,
        .row_step = in->row_step,
        .out_step = out->row_step,
        .spans_columns = plan->spans_columns,
    };
    const int64_t reduction = plan->reduction;
    const float count = region.rows * (region.spans_columns ? region.columns : 1);
    const vec zeros[GROUP] = {0};
    vec centre[GROUP] = {0}, scale[GROUP], shift[GROUP] = {0};
    if (reduction != DIVIDE_BY_RMS) {
        bool is_largest = reduction == AMAX || reduction >= SOFTMAX;
        gather_statistic(&region, zeros, centre, is_largest ? LARGEST : VALUES);
        if (reduction == MEAN || reduction == STANDARDIZE) EACH_OF(GROUP) centre[i] /= count;
    }
    if (reduction <= AMAX) {
        if (region.spans_columns) *region.out = centre[0][0];
        else store_group(region.out, region.written, centre);
        return;
    }
    gather_statistic(&region, centre, scale, reduction >= SOFTMAX ? DECAYS : SQUARES);
    if (reduction == SOFTMAX) {
        EACH_OF(GROUP) scale[i] = 1.0f / scale[i], centre[i] = zeros[i];
        region.x = region.out, region.row_step = region.out_step;
        region.end = (float *)operands[0] + out->extent;
    } else if (reduction == LOG_SOFTMAX) {
        EACH_OF(GROUP) shift[i] = -logarithm(scale[i]), scale[i] = splat(1);
    } else {
        EACH_OF(GROUP) scale[i] = 1.0f / square_root(scale[i] / count + plan->eps);
    }
    rescale(&region, centre, scale, shift);
}

/* Pools many short rows, without the cost of a block for each. Each band has its own output. */
static void sum_rows(const void *context, const Block *block, void *const *operands,
                     void *unused) {
    const Reduction *plan = context;
    const Loop *loop = &plan->loop;
    const Operand *out = loop->operands, *in = out + 1;
    const float *x = (float *)operands[1] + block_offset(loop, block, in);
    const float *end = (float *)operands[1] + in->extent;
    float *to = (float *)operands[0] + block_offset(loop, block, out);
    const int64_t columns = block->columns, last = (columns - 1) & -LANES;
    const bits mask = first_lanes(columns - last);
    const float count = plan->reduction == MEAN ? loop->columns : 1;
    for (int64_t r = 0; r < block->rows; r++, x += in->row_step, to += out->row_step) {
        vec sum = (vec)(mask & (bits)load_some(x + last, columns - last, end));
        int64_t c = 0;
        while (c + GROUP * LANES <= last) {
            vec partial[GROUP] = {0};
            const int64_t stop = least(last, c + TERMS_AT_ONCE * GROUP * LANES) - GROUP * LANES;
            for (; c <= stop; c += GROUP * LANES) EACH_OF(GROUP) partial[i] += load(x + c + i * LANES);
            sum += (partial[0] + partial[1]) + (partial[2] + partial[3]);
        }
        for (; c < last; c += LANES) sum += load(x + c);
        *to = total(sum) / count;
    }
}

static bool reduce(const Reduction *plan, void *const *operands, int64_t threads) {
    return run_loop(&plan->loop, plan->keeps_rows ? sum_rows : reduce_block, plan, operands, 0, threads);
}
