/* The CPU engine, as one translation unit. Compile with -DLANES=4, 8 or 16. */

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define EXPORT __attribute__((visibility("default")))

/* Each file uses those above it. */
#include "vector.c"
#include "bytes.c"
#include "threads.c"
#include "bands.c"
#include "window.c"
#include "activations.c"
#include "sink.c"
#include "gather.c"
#include "gather_bytes.c"
#include "gather_doubled.c"
#include "prologue.c"
#include "patches.c"
#include "tile.c"
#include "multiply.c"
#include "multiply_dense.c"
#include "multiply_bytes.c"
#include "convolve.c"
#include "bundles.c"
#include "winograd_transforms.c"
#include "winograd_multiply.c"
#include "winograd.c"
#include "stretches.c"
#include "depthwise_window.c"
#include "depthwise_floats.c"
#include "depthwise_bytes.c"
#include "depthwise.c"
#include "max_pool.c"
#include "relayout.c"
#include "resample.c"
#include "functions.c"
#include "loops.c"
#include "pointwise.c"
#include "reduce.c"
#include "attention.c"
#include "tape.c"

EXPORT int lanes(void) { return LANES; }
EXPORT int panel_flip(void) { return PANEL_FLIP; }
EXPORT int pairs_saturate(void) { return PAIRS_SATURATE; }
