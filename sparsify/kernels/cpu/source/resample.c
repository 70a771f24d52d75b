/* Resizes or pads images by tables: each output takes one source row and column, or blends two. */

/* Mirrors abi.py. Tables are by tap and then by output, and the columns' are whole vectors long. */
typedef struct {
    int64_t taps;
    const int32_t *rows, *columns;
    const float *row_weights, *column_weights;
    const int32_t *windows; /* the first of LANES sources that hold all of a vector's, or -1 */
    const uint8_t *picks;   /* for bytes, whose vectors have 16 lanes: columns within windows */
} Tables;

typedef struct {
    const Tables *tables;
    const Sweep *sweep;
    const void *x;
    void *out;
} Resampling;

INLINE vec permuted(vec x, bits lanes) {
#ifdef __clang__
    vec result;
    UNROLLED for (int lane = 0; lane < LANES; lane++) result[lane] = x[lanes[lane] & (LANES - 1)];
    return result;
#else
    return __builtin_shuffle(x, lanes);
#endif
}

INLINE void resample_across(const Tables tables, float *line, const float *row, int64_t pitch,
                            const int taps) {
    for (int64_t i = 0; i < pitch; i += LANES) {
        vec sum = {0};
        UNROLLED for (int t = 0; t < taps; t++) {
            const int32_t *columns = tables.columns + t * pitch + i;
            const int32_t window = tables.windows[(uint64_t)(t * pitch + i) / LANES];
            vec x = {0};
            if (window >= 0)
                x = permuted(load(row + window), (bits)load((const float *)columns) - window);
            else
                for (int lane = 0; lane < LANES; lane++) x[lane] = row[columns[lane]];
            if (taps == 1) sum = x;
            else sum += x * load(tables.column_weights + t * pitch + i);
        }
        store(line + i, sum);
    }
}

/* A source row is resampled across once, into the line of its parity. */
INLINE void resample_rows(const Resampling *job, int64_t channel, int64_t first, int64_t end,
                          float *lines, float *spare, const int taps) {
    const Sweep *sweep = job->sweep;
    const Tables tables = *job->tables;
    const int64_t width = sweep->x.out_size, pitch = whole_vectors(width), size = sweep->x.size;
    const float *in = (const float *)job->x + channel * sweep->channel_step;
    float *out = (float *)job->out + channel * sweep->out_pitch;
    int64_t image = first / sweep->y.out_size, y = first % sweep->y.out_size, held[2] = {-1, -1};
    for (int64_t at = first * width; at < end * width; at += width) {
        const float *sources[2];
        UNROLLED for (int t = 0; t < taps; t++) {
            const int64_t source = tables.rows[t * sweep->y.out_size + y], parity = source & 1;
            const int64_t start = image * sweep->image_step + source * sweep->y.step;
            sources[t] = lines + parity * pitch;
            if (held[parity] == start) continue;
            const float *row = read_pixels(in, sweep->bands, start, size, spare, FLOATS);
            if (row != spare && (const float *)job->x + sweep->extent - row < size + LANES)
                row = memcpy(spare, row, size * sizeof(float));
            resample_across(tables, lines + parity * pitch, row, pitch, taps);
            held[parity] = start;
        }
        const bool is_direct = width >= LANES && unbroken(sweep->out_bands, at, width) == width;
        float *to = is_direct ? out + banded(sweep->out_bands, at) : spare;
        const float upper = taps == 2 ? tables.row_weights[y] : 1;
        const float lower = taps == 2 ? tables.row_weights[sweep->y.out_size + y] : 0;
        for (int64_t next = 0, last = most(0, width - LANES); next < width; next += LANES) {
            const int64_t i = least(next, last); /* the last vector overlaps the one before */
            vec x = load(sources[0] + i);
            if (taps == 2) x = x * upper + load(sources[1] + i) * lower;
            store(to + i, x);
        }
        if (!is_direct) write_pixels(out, sweep->out_bands, at, width, spare, FLOATS);
        if (++y == sweep->y.out_size) y = 0, image++;
    }
}

typedef uint8_t sixteen __attribute__((vector_size(16), aligned(1), may_alias));

INLINE sixteen picked(sixteen x, sixteen picks) {
#ifdef __clang__
    sixteen result;
    UNROLLED for (int lane = 0; lane < 16; lane++) result[lane] = x[picks[lane] & 15];
    return result;
#else
    return __builtin_shuffle(x, picks);
#endif
}

/* Bytes have one tap. */
static void resample_bytes(const Resampling *job, int64_t channel, int64_t first, int64_t end,
                           uint8_t *line, uint8_t *spare) {
    const Sweep sweep = *job->sweep;
    const Tables tables = *job->tables;
    const Format format = {.is_byte = true};
    const int64_t width = sweep.x.out_size, size = sweep.x.size;
    const uint8_t *x = job->x, *in = x + channel * sweep.channel_step;
    uint8_t *out = (uint8_t *)job->out + channel * sweep.out_pitch;
    int64_t image = first / sweep.y.out_size, y = first % sweep.y.out_size, held = -1;
    for (int64_t at = first * width; at < end * width; at += width) {
        const int64_t start = image * sweep.image_step + tables.rows[y] * sweep.y.step;
        if (start != held) {
            const uint8_t *row = read_pixels(in, sweep.bands, start, size, spare, format);
            if (row != spare && x + sweep.extent - row < size + 16) row = memcpy(spare, row, size);
            for (int64_t i = 0; i < width; i += 16) {
                const int32_t window = tables.windows[i / 16];
                if (window < 0)
                    for (int64_t c = i; c < i + 16; c++) line[c] = row[tables.columns[c]];
                else
                    *(sixteen *)(line + i) = picked(*(const sixteen *)(row + window),
                                                    *(const sixteen *)(tables.picks + i));
            }
            held = start;
        }
        write_pixels(out, sweep.out_bands, at, width, line, format);
        if (++y == sweep.y.out_size) y = 0, image++;
    }
}

/* A task is the output rows of one channel that start in one band. */
static void resample_tasks(const void *context, Worker *worker) {
    const Resampling *job = context;
    const Sweep *sweep = job->sweep;
    const int64_t width = sweep->x.out_size, pitch = whole_vectors(width);
    const int64_t floats = 2 * pitch + most(pitch, sweep->x.size + LANES);
    float *lines = allocate(floats * sizeof(float));
    for (int64_t task; lines && next_task(worker, &task);) {
        const int64_t channel = task % sweep->channels;
        const int64_t start = task / sweep->channels * sweep->out_bands.pixels;
        const int64_t first = ceil_div(start, width);
        const int64_t end = least(ceil_div(start + sweep->out_bands.pixels, width),
                                  sweep->batch * sweep->y.out_size);
        float *spare = lines + 2 * pitch;
        if (job->tables->picks)
            resample_bytes(job, channel, first, end, (uint8_t *)lines, (uint8_t *)spare);
        else if (job->tables->taps == 1) resample_rows(job, channel, first, end, lines, spare, 1);
        else resample_rows(job, channel, first, end, lines, spare, 2);
    }
    free(lines);
}

/* Needs contiguous rows, and writes channel-major planes. Two taps are neighbours or the same. */
static bool resample(const Tables *tables, const Sweep *sweep, const void *x, void *out,
                     int64_t threads) {
    Resampling job = {tables, sweep, x, out};
    int64_t pixels = sweep->batch * sweep->y.out_size * sweep->x.out_size;
    int64_t tasks = band_count(sweep->out_bands, pixels, threads) * sweep->channels;
    return run_tasks(resample_tasks, &job, tasks, threads, sweep->out_bands.gap);
}
