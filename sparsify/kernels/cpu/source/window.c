/* A window that slides over a strided NCHW input. Mirrors abi.py; steps count elements. */

typedef struct {
    int64_t size, step, out_size;
    int64_t taps, stride, dilation, padding;
} Axis;

typedef struct {
    int64_t batch, image_step;
    int64_t channels, channel_step;
    Axis y, x;
    int64_t extent;    /* from the input's first element to just past its last */
    int64_t out_pitch; /* between output channels */
    int64_t out_image_step;
    Bands bands, out_bands; /* only channel-major tensors have gaps */
    int64_t residual_gap;   /* its bands are as long as the output's */
    int64_t x_siblings, out_siblings; /* if they are strips: how many more their tensors have */
    int64_t leading, trailing;        /* pixels of output that `depthwise` leaves to those */
    int64_t odd_row;                  /* how much further on the odd rows of doubled images lie */
} Sweep;

INLINE int64_t row_start(const Sweep *sweep, int64_t row) {
    return row * sweep->y.step + (row & 1) * sweep->odd_row;
}

INLINE int64_t input_position(const Axis *axis, int64_t output, int64_t tap) {
    return output * axis->stride + tap * axis->dilation - axis->padding;
}

INLINE bool is_inside(const Axis *axis, int64_t position) {
    return position >= 0 && position < axis->size;
}
