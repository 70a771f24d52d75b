/* Winograd's F(4, 3), at the points 0, 1, -1, 2, -2 and infinity.
 *
 * The usual fractions are cleared from the filter's transform and made up for by one division at
 * the end. That makes the filter's transform cheap, and keeps sums of small integers exact.
 */

#define SQUARE 4                /* outputs along each side of a square */
#define PATCH 6                 /* inputs that they read, and points */
#define POINTS (PATCH * PATCH)
#define OUTPUT_SCALE 576.0f     /* 24 for each axis */

INLINE vec filter_at(const int point, vec first, vec middle, vec last) {
    switch (point) {
    case 0: return first;
    case 1: return first + last + middle;
    case 2: return first + last - middle;
    case 3: return first + 4.0f * last + 2.0f * middle;
    case 4: return first + 4.0f * last - 2.0f * middle;
    default: return last;
    }
}

/* Six inputs to six points. */
INLINE void transform_input(const vec *from, int64_t from_step, vec *to, int64_t to_step) {
    vec d[PATCH];
    UNROLLED for (int i = 0; i < PATCH; i++) d[i] = from[i * from_step];
    vec even_1 = d[4] - 4.0f * d[2], odd_1 = d[3] - 4.0f * d[1];
    vec even_2 = d[4] - d[2], odd_2 = d[3] - d[1];
    to[0] = even_2 + 4.0f * (d[0] - d[2]);
    to[to_step] = even_1 + odd_1;
    to[2 * to_step] = even_1 - odd_1;
    to[3 * to_step] = even_2 + 2.0f * odd_2;
    to[4 * to_step] = even_2 - 2.0f * odd_2;
    to[5 * to_step] = d[5] - d[3] - 4.0f * odd_2;
}

/* Six points to four outputs, each 24 times too large. */
INLINE void transform_output(const vec *from, int64_t from_step, vec *to, int64_t to_step) {
    vec m[PATCH];
    UNROLLED for (int i = 0; i < PATCH; i++) m[i] = from[i * from_step];
    vec even_1 = m[1] + m[2], odd_1 = m[2] - m[1];
    vec even_2 = m[3] + m[4], odd_2 = m[3] - m[4];
    to[0] = even_2 - 4.0f * even_1 + 6.0f * m[0];
    to[to_step] = 2.0f * odd_2 + 4.0f * odd_1;
    to[2 * to_step] = 4.0f * (even_2 - even_1);
    to[3 * to_step] = 8.0f * odd_2 + 4.0f * odd_1 + 24.0f * m[5];
}
