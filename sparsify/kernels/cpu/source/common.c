/* What both of the engine's translation units start with. Compile with -DLANES=4, 8 or 16.
 *
 * There are two so that two cores share the build. Each file uses those above it.
 */

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define EXPORT __attribute__((visibility("default")))

#include "vector.c"
#include "bytes.c"
#include "threads.c"
#include "bands.c"
#include "window.c"
#include "activations.c"
#include "sink.c"
#include "gather.c"

/* Mirrors abi.py; prologue.c explains it. */
typedef struct {
    const float *scale, *shift;
    int64_t scale_step, shift_step;
    float low, high;
} Prologue;

/* Mirrors abi.py; gather_doubled.c explains it. */
typedef struct {
    Sweep sweep;
    int64_t first_channel; /* of the layer's input, whose own memory lacks these channels */
    int64_t odd_column;    /* elements from an even column's phase to the next */
    const void *x;
} Doubled;

typedef struct Weights Weights;

/* The one call from a unit into the other. */
bool convolve_after(const Prologue *prologue, const Doubled *doubled, const Weights *weights,
                    const Sweep *sweep, const void *x, const void *residual, int64_t residual_pitch,
                    void *out, int64_t threads);
