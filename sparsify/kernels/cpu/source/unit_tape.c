/* The translation unit of the tape, and of all its steps but those in unit_convolve.c. */

#include "common.c"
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

ParallelFor parallel_for;

EXPORT void use_pool(ParallelFor torch_parallel_for) { parallel_for = torch_parallel_for; }
EXPORT int lanes(void) { return LANES; }
EXPORT int pairs_saturate(void) { return PAIRS_SATURATE; }
