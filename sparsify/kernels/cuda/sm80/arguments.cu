// Mirrors arguments.py.

struct View {
  char* start;
  u64 image_bytes, row_bytes, pixel_bytes;

  DEVICE char* at(u32 image, u32 y, u32 x) const {
    return start + image * image_bytes + y * row_bytes + x * pixel_bytes;
  }
};

// The input and the weights of one layer. packing.py lays the weights out.
struct Source {
  View input;
  const char* stages;
  const uint4* second_steps;
  const char* padding;  // 16 bytes of the input's zero point
  u32 height, width, channel_bytes, stage_count;
  Divisor band_columns;  // the strips of a band, and their halo
};

struct Arguments {
  View output, pooled, residual;
  const float* vectors;
  u32 vector_length, filters, batch, out_height, out_width;
  Divisor filter_tiles, bands, width;  // the last two are an image's, in strips
  Numbers numbers;
  Source sources[2];  // the layer, and any shortcut
};

struct Strip { u32 band, image, y, x; };

// `column` may run on into later bands, which have `width` each.
DEVICE Strip locate(const Arguments& a, u32 band, u32 column, Divisor width) {
  if (IS_FLAT) return {band + column, 0, (band + column) * ROWS, 0};
  band += column / width;
  return {band, band / a.bands, band % a.bands * ROWS, column % width};
}
