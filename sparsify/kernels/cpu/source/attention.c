/* Attention, and products of two tensors, with vectors across the tokens of the engine's layout.
 *
 * A block is a strip of queries. Each lane has its own softmax, and the keys and values are
 * broadcast from wherever they lie. So nothing is transposed, and the scores stay in cache.
 */

#define QUERY_VECTORS 3

/* Steps count floats. */
typedef struct {
    int64_t rows, terms, row_step, term_step;
} Factor;

/* The loop's operands are the output, the queries, the keys, the values and perhaps a mask. A
 * product has the output, the factor that lies like it, and the other, which `keys` describes. */
typedef struct {
    Loop loop;
    Factor keys, values;
    int64_t has_mask;
    float scale;
} Attention;

typedef vec Strip[QUERY_VECTORS];

INLINE void multiply_rows(Strip *out, const float *x, Factor factor, const Strip *strips,
                          const int vectors) {
    for (int64_t first = 0; first < factor.rows; first += 4) {
        const float *rows[4];
        vec sum[4][QUERY_VECTORS] = {0};
        UNROLLED for (int r = 0; r < 4; r++)
            rows[r] = x + least(first + r, factor.rows - 1) * factor.row_step;
        for (int64_t t = 0, at = 0; t < factor.terms; t++, at += factor.term_step)
            UNROLLED for (int r = 0; r < 4; r++)
                UNROLLED for (int v = 0; v < vectors; v++) sum[r][v] += rows[r][at] * strips[t][v];
        UNROLLED for (int r = 0; r < 4; r++)
            UNROLLED for (int v = 0; v < QUERY_VECTORS; v++) out[first + r][v] = sum[r][v];
    }
}

/* Fills `out` up to a multiple of four rows. */
NOINLINE void multiply_factor(Strip *out, const float *x, Factor factor, const Strip *strips,
                              int64_t columns) {
    UNROLLED for (int n = 1; n <= QUERY_VECTORS; n++)
        if (ceil_div(columns, LANES) == n) multiply_rows(out, x, factor, strips, n);
}

/* Lanes past the block's columns become zero. */
INLINE vec load_columns(const Operand *operand, const float *start, int64_t at, int64_t columns,
                        int v) {
    const int64_t count = columns - v * LANES;
    if (count <= 0) return splat(0);
    if (!operand->column_step) return splat(start[at]);
    vec x = load_some(start + at + v * LANES, count, start + operand->extent);
    return count < LANES ? (vec)((bits)x & first_lanes(count)) : x;
}

static void read_strips(const Loop *loop, const Block *block, const float *start, int64_t rows,
                        float scale, Strip *to) {
    const Operand *operand = &loop->operands[1];
    int64_t at = block_offset(loop, block, operand);
    for (int64_t r = 0; r < rows; r++, at += operand->row_step)
        UNROLLED for (int v = 0; v < QUERY_VECTORS; v++)
            to[r][v] = scale * load_columns(operand, start, at, block->columns, v);
}

static void write_strips(const Loop *loop, const Block *block, float *out, int64_t rows,
                         const Strip *from, const vec *scale) {
    const int64_t columns = loop->may_overshoot ? whole_vectors(block->columns) : block->columns;
    out += block_offset(loop, block, loop->operands);
    for (int64_t r = 0; r < rows; r++, out += loop->operands[0].row_step)
        UNROLLED for (int v = 0; v < QUERY_VECTORS; v++)
            store_some(out + v * LANES, from[r][v] * scale[v], columns - v * LANES);
}

/* Leaves the softmax's numerators, and gives each lane's factor. As in torch, a query whose keys
 * are all masked gets zeros. */
INLINE void exponentiate(Strip *scores, int64_t keys, vec *factors) {
    vec largest[QUERY_VECTORS];
    UNROLLED for (int v = 0; v < QUERY_VECTORS; v++) largest[v] = splat(-__FLT_MAX__);
    for (int64_t k = 0; k < keys; k++)
        UNROLLED for (int v = 0; v < QUERY_VECTORS; v++) largest[v] = raised(largest[v], scores[k][v]);
    for (int64_t k = keys; k % GROUP; k++)
        UNROLLED for (int v = 0; v < QUERY_VECTORS; v++) scores[k][v] = splat(-__builtin_inff());
    for (int v = 0; v < QUERY_VECTORS; v++) {
        vec sum = {0}, x[GROUP];
        for (int64_t k = 0; k < keys; k += GROUP) {
            EACH_OF(GROUP) x[i] = scores[k + i][v] - largest[v];
            decay(x, GROUP);
            EACH_OF(GROUP) scores[k + i][v] = x[i];
            sum += (x[0] + x[1]) + (x[2] + x[3]);
        }
        factors[v] = (vec)((bits)(1.0f / sum) & (sum != 0.0f));
    }
}

static void attention_block(const void *context, const Block *block, void *const *operands,
                            void *memory) {
    const Attention *plan = context;
    const Loop *loop = &plan->loop;
    const Operand *each = loop->operands;
    const int64_t keys = plan->keys.rows;
    Strip *scores = memory, *channels = scores + keys + 3;
    read_strips(loop, block, operands[1], plan->keys.terms, plan->scale, channels);
    multiply_factor(scores, (float *)operands[2] + block_offset(loop, block, &each[2]), plan->keys,
                    channels, block->columns);
    vec factors[QUERY_VECTORS];
    if (!plan->values.rows) {
        UNROLLED for (int v = 0; v < QUERY_VECTORS; v++) factors[v] = splat(1);
        write_strips(loop, block, operands[0], keys, scores, factors);
        return;
    }
    if (plan->has_mask) {
        int64_t at = block_offset(loop, block, &each[4]);
        for (int64_t k = 0; k < keys; k++, at += each[4].row_step)
            UNROLLED for (int v = 0; v < QUERY_VECTORS; v++)
                scores[k][v] += load_columns(&each[4], operands[4], at, block->columns, v);
    }
    exponentiate(scores, keys, factors);
    multiply_factor(channels, (float *)operands[3] + block_offset(loop, block, &each[3]), plan->values,
                    scores, block->columns);
    write_strips(loop, block, operands[0], plan->values.rows, channels, factors);
}

static bool attend(const Attention *plan, void *const *operands, int64_t threads) {
    int64_t strips = plan->keys.rows + 3 + most(plan->keys.terms, plan->values.rows + 3);
    return run_loop(&plan->loop, attention_block, plan, operands, strips * sizeof(Strip), threads);
}
