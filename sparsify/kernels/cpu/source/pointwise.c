/* Any chain of pointwise operations in one pass: each in turn over a block that stays in L1. */

#define BLOCK_FLOATS 512
#define MOST_SLOTS 32

/* In the order of OPERATION_CODES in abi.py. */
enum {
    ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM, SELECT, ABSOLUTE, EXP, EXPM1, LOG, LOG1P,
    SQRT, MULTIPLY_ADD, QUANTISE, DEQUANTISE, ACTIVATE
};

/* Slots number the loop's operands, and then each instruction's result. The last is the output.
 * Bytes are their whole numbers there. */
typedef struct {
    int64_t operation, slots[3];
    Activation activation;
    Format format; /* to quantise to, or to dequantise from */
} Instruction;

typedef struct {
    Loop loop;
    int64_t operands, length;
    const Instruction *instructions;
} Pointwise;

/* Rows of vectors. `step` is 0 where a row is one vector over and over. */
typedef struct {
    const float *start;
    int64_t row_step, step;
} Slot;

typedef float Spare[BLOCK_FLOATS + CACHE_LINE / sizeof(float)];

/* Four rows by four columns at a time. Returns how many rows it copied. */
static int64_t copy_transposed(float *to, int64_t pitch, const float *from, int64_t column_step,
                               int64_t rows, int64_t columns) {
    for (int64_t next = 0; next < columns; next += 4) {
        const int64_t c = least(next, columns - 4); /* the last four overlap those before */
        for (int64_t r = 0; r + 4 <= rows; r += 4) {
            quad square[4];
            UNROLLED for (int n = 0; n < 4; n++)
                memcpy(&square[n], from + (c + n) * column_step + r, sizeof(quad));
            transpose(square);
            UNROLLED for (int n = 0; n < 4; n++)
                memcpy(to + (r + n) * pitch + c, &square[n], sizeof(quad));
        }
    }
    return rows / 4 * 4;
}

/* The operand's block where it lies, or else a copy in `spare`. */
INLINE Slot fetch(const Operand *operand, const float *from, int64_t room, int64_t rows,
                  int64_t columns, float *spare) {
    const int64_t pitch = whole_vectors(columns), step = operand->column_step;
    const int64_t row_step = operand->row_step;
    if (!row_step) rows = 1;
    if (!step) {
        for (int64_t r = 0; r < rows; r++) store(spare + r * LANES, splat(from[r * row_step]));
        return (Slot){spare, row_step ? LANES : 0, 0};
    }
    const bool has_room = (rows - 1) * row_step + pitch * step <= room;
    if (step == 1 && has_room) return (Slot){from, row_step, LANES};
    int64_t r = 0;
    if (columns < pitch)
        for (int64_t i = 1; i <= rows; i++) store(spare + i * pitch - LANES, splat(1));
    if (step == 2 && has_room) {
        for (; r < rows; r++)
            for (int64_t c = 0; c < pitch; c += LANES)
                store(spare + r * pitch + c, load_even(from + r * row_step + 2 * c));
    } else if (row_step == 1 && columns >= 4) {
        r = copy_transposed(spare, pitch, from, step, rows, columns);
    }
    for (; r < rows; r++)
        for (int64_t c = 0; c < columns; c++) spare[r * pitch + c] = from[r * row_step + c * step];
    return (Slot){spare, row_step ? pitch : 0, LANES};
}

static Slot fetch_bytes(const Operand *operand, const uint8_t *from, int64_t room, int64_t rows,
                        int64_t columns, float *spare) {
    const int64_t pitch = whole_vectors(columns), step = operand->column_step;
    const Format format = operand->format;
    for (int64_t r = 0; r < (operand->row_step ? rows : 1); r++) {
        const int64_t start = r * operand->row_step;
        float *to = spare + r * pitch;
        if (step == 1 && start + pitch <= room) {
            for (int64_t c = 0; c < pitch; c += LANES)
                store(to + c, steps_of(widened(from + start + c), format));
            continue;
        }
        store(to + pitch - LANES, splat(1));
        for (int64_t c = 0; c < columns; c++) to[c] = steps_at(from, start + c * step, format);
    }
    return (Slot){spare, operand->row_step ? pitch : 0, LANES};
}

/* For the functions that take groups of vectors. */
NOINLINE void transform(unaligned_vec *to, const unaligned_vec *from, int64_t vectors,
                        const Instruction *instruction) {
    if (instruction->operation == ACTIVATE) activate(to, from, vectors, instruction->activation);
    else if (instruction->operation == EXP) BY_GROUPS(to, from, vectors, exponential(x, n))
    else BY_GROUPS(to, from, vectors, exponential_less_one(x, n))
}

NOINLINE void execute(const Instruction *instruction, const Slot *slots, float *out,
                      int64_t out_step, int64_t rows, int64_t pitch) {
    const Slot first = slots[instruction->slots[0]], second = slots[instruction->slots[1]];
    const Slot third = slots[instruction->slots[2]];
    const float scale = instruction->format.scale, zero = instruction->format.zero;
    const float zero_point = zero - instruction->format.flip;
#define APPLY(result)                                                                            \
    for (int64_t r = 0; r < rows; r++, out += out_step) {                                        \
        const float *p = first.start + r * first.row_step;                                       \
        const float *q = second.start + r * second.row_step;                                     \
        const float *s = third.start + r * third.row_step;                                       \
        for (int64_t i = 0; i < pitch; i += LANES) {                                             \
            __attribute__((unused)) vec a = load(p), b = load(q), c = load(s);                   \
            store(out + i, result);                                                              \
            p += first.step, q += second.step, s += third.step;                                  \
        }                                                                                        \
    }                                                                                            \
    break
    switch (instruction->operation) {
    case ADD: APPLY(a + b);
    case SUBTRACT: APPLY(a - b);
    case MULTIPLY: APPLY(a * b);
    case DIVIDE: APPLY(a / b);
    case MAXIMUM: APPLY(larger(a, b));
    case MINIMUM: APPLY(smaller(a, b));
    case SELECT: APPLY(choose(a > 0.0f, b, c));
    case ABSOLUTE: APPLY(magnitude(a));
    case LOG: APPLY(logarithm(a));
    case LOG1P: APPLY(logarithm_of_one_plus(a));
    case SQRT: APPLY(square_root(a));
    case MULTIPLY_ADD: APPLY(a * b + c);
    case QUANTISE: APPLY(rounded(at_most(at_least(a / scale, -zero), 255 - zero)) + zero_point);
    case DEQUANTISE: APPLY((a - zero_point) * scale);
    default:
        if (first.step && first.row_step == pitch && out_step == pitch) pitch *= rows, rows = 1;
        for (int64_t r = 0; r < rows; r++, out += out_step) {
            const float *from = first.start + r * first.row_step;
            for (int64_t i = 0; !first.step && i < pitch; i += LANES) store(out + i, load(from));
            transform((unaligned_vec *)out, (const unaligned_vec *)(first.step ? from : out),
                      pitch / LANES, instruction);
        }
    }
#undef APPLY
}

/* Writes the block's own floats and no others. */
static void scatter(const Operand *operand, float *to, Slot from, int64_t rows, int64_t columns) {
    const int64_t step = operand->column_step;
    int64_t done = 0;
    if (step == 2 && operand->row_step == 1 && rows == 2) /* as in a pixel shuffle */
        for (; done + LANES <= columns; done += LANES) {
            const float *at = from.start + (from.step ? done : 0);
            store_zipped(to + 2 * done, load(at), load(at + from.row_step));
        }
    for (int64_t r = 0; r < rows; r++, to += operand->row_step) {
        const float *row = from.start + r * from.row_step;
        if (step == 1)
            for (int64_t c = 0; c < columns; c += LANES, row += from.step)
                store_some(to + c, load(row), columns - c);
        else
            for (int64_t c = done; c < columns; c++) to[c * step] = row[from.step ? c : 0];
    }
}

/* The same for bytes, from rows that are stored in full. */
static void scatter_bytes(const Operand *operand, uint8_t *to, Slot from, int64_t rows,
                          int64_t columns) {
    const int64_t step = operand->column_step;
    uint8_t near[BLOCK_FLOATS];
    const Sink sink = sink_for(&(Epilogue){.output = operand->format}, false, step == 1 ? to : near,
                               step == 1 ? operand->row_step : columns, NULL, 0);
    write_bytes(&sink, (Rows){(float *)from.start, from.row_step, rows, columns});
    for (int64_t r = 0; step != 1 && r < rows; r++)
        for (int64_t c = 0; c < columns; c++)
            to[r * operand->row_step + c * step] = near[r * columns + c];
}

/* Of bytes that only move. */
static void copy_block(const Loop *loop, const Block *block, uint8_t *to, const uint8_t *from) {
    const Operand *out = loop->operands, *in = out + 1;
    const int64_t step = out->column_step, from_step = in->column_step, columns = block->columns;
    to += block_offset(loop, block, out), from += block_offset(loop, block, in);
    for (int64_t r = 0; r < block->rows; r++) {
        uint8_t *row = to + r * out->row_step;
        const uint8_t *source = from + r * in->row_step;
        if (step == 1 && from_step == 1) memcpy(row, source, columns);
        else for (int64_t c = 0; c < columns; c++) row[c * step] = source[c * from_step];
    }
}

static void pointwise_block(const void *context, const Block *block, void *const *operands,
                            void *memory) {
    const Pointwise *plan = context;
    const Loop *loop = &plan->loop;
    const int64_t rows = block->rows, columns = block->columns, pitch = whole_vectors(columns);
    const Operand *out = loop->operands;
    if (out->format.is_byte && !plan->length)
        return copy_block(loop, block, operands[0], operands[1]);
    Spare *spare = memory;
    Slot slots[MOST_SLOTS];
    int64_t n = 1;
    for (; n < plan->operands; n++) {
        const Operand *operand = &loop->operands[n];
        const int64_t at = block_offset(loop, block, operand);
        const void *from = element(operands[n], at, operand->format);
        slots[n] = operand->format.is_byte
                       ? fetch_bytes(operand, from, operand->extent - at, rows, columns, spare[n])
                       : fetch(operand, from, operand->extent - at, rows, columns, spare[n]);
    }
    void *to = element(operands[0], block_offset(loop, block, out), out->format);
    const bool is_direct =
        !out->format.is_byte && out->column_step == 1 && (columns == pitch || loop->may_overshoot);
    for (int64_t i = 0; i < plan->length; i++, n++) {
        if (is_direct && i == plan->length - 1) {
            execute(&plan->instructions[i], slots, to, out->row_step, rows, pitch);
            return;
        }
        execute(&plan->instructions[i], slots, spare[n], pitch, rows, pitch);
        slots[n] = (Slot){spare[n], pitch, LANES};
    }
    if (out->format.is_byte) scatter_bytes(out, to, slots[n - 1], rows, columns);
    else scatter(out, to, slots[n - 1], rows, is_direct ? pitch : columns);
}

static bool pointwise(const Pointwise *plan, void *const *operands, int64_t threads) {
    int64_t size = (plan->operands + plan->length) * sizeof(Spare);
    return run_loop(&plan->loop, pointwise_block, plan, operands, size, threads);
}
