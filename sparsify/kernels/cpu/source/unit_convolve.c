/* The translation unit of sparse and dense convolutions, which take half of the build. */

#include "common.c"
#include "gather_bytes.c"
#include "gather_doubled.c"
#include "prologue.c"
#include "patches.c"
#include "tile.c"
#include "multiply.c"
#include "multiply_dense.c"
#include "multiply_bytes.c"
#include "convolve.c"

EXPORT int panel_flip(void) { return PANEL_FLIP; }
