// What comes before each of the Hopper kernels, after elementwise.cu.

constexpr u32 PIXEL_BYTES = 128;  // 64 channels of 16 bits

// Where a 16-byte unit of a pixel lies, as the copy engine swizzles pixels of 64 or 128 bytes.
DEVICE u32 swizzled(u32 pixel, u32 unit, u32 pixel_bytes) {
  return pixel * pixel_bytes + (unit ^ (pixel_bytes == 128 ? pixel % 8 : pixel / 2 % 4)) * 16;
}

struct __align__(64) TensorMap { u64 opaque[16]; };

struct Corner { int image, column, row; };

// The previous kernel may still be running. Whoever touches activations waits for it, and so does
// whoever could block on them, or a watchdog would count its time.
DEVICE void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void admit_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

DEVICE void publish_to_async_units() { asm volatile("fence.proxy.async.shared::cta;":::"memory"); }

DEVICE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

DEVICE void store_box(u32 buffer, const TensorMap& map, u32 channel, Corner at) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];"
               ::"r"(buffer), "l"(&map), "r"(channel), "r"(at.image), "r"(at.column), "r"(at.row)
               : "memory");
}

DEVICE void store_if(bool condition, void* address, u32 word) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u32 [%1], %2;}"
               ::"r"((u32)condition), "l"(address), "r"(word) : "memory");
}

DEVICE void store_if(bool condition, void* address, u16 bits) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u16 [%1], %2;}"
               ::"r"((u32)condition), "l"(address), "h"(bits) : "memory");
}

DEVICE u32 descriptor_address(u32 address) { return (address & 0x3ffff) / 16; }

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until no more than `PENDING` commits are in flight.
template <int PENDING>
DEVICE void await_commits() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from reading sums before the wait that ends their products.
template <int COUNT>
DEVICE void take_sums(float (&sums)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(sums[i])::"memory");
}

template <int COUNT>
DEVICE void take_sums(int (&sums)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+r"(sums[i])::"memory");
}

template <typename Sums>
DEVICE void await_products(Sums& sums) { await_commits<0>(), take_sums(sums); }
