// y = x · wᵀ for CPUs, with vector loads. w holds `rows` of a matrix's `y_width` rows, from `first_row` on.
//
// A work-item takes one row from each quarter of w, and uses the four for every position while they are in
// cache. The next item takes the next four, so a thread reads four long streams, which prefetch well.

// The PoCL wheel inlines no built-in function, and calls to load a vector would take most of the time.
// These lines do what its `vload16` and `vload_half16` do.
#if defined(POCL_DEVICE_ADDRESS_BITS) && defined(__F16C__) && __clang_major__ == 14
typedef float16 __attribute__((aligned(4))) loose_floats;
typedef short8 __attribute__((aligned(2))) loose_shorts;
#define widen8(p) as_float8(__builtin_ia32_vcvtph2ps256(*(IN loose_shorts *)(p)))
#if defined(FLOAT)
#undef load16
#define load16(p) (*(IN loose_floats *)(p))
#elif defined(HALF_STORAGE)
#undef load16
#define load16(p) (float16)(widen8(p), widen8(p + 8))
#endif
#endif

__kernel void product(OUT real *y, IN real *x, IN real *w, int n, int rows, int first_row, int y_width,
                      int x_start, int x_width, int positions) {
    const int row = get_global_id(0), quarter = (rows + 3) / 4;
    if (row >= quarter) return;
#define ROW(q) (w + (size_t)(row + q * quarter < rows ? row + q * quarter : row) * n)
    IN real *w0 = ROW(0), *w1 = ROW(1), *w2 = ROW(2), *w3 = ROW(3);

    for (int t = 0; t < positions; t++) {
        IN real *input = x + t * x_width + x_start;
        float16 s0 = 0, s1 = 0, s2 = 0, s3 = 0;
        int j = 0;
        for (; j + 16 <= n; j += 16) {
            const float16 v = load16(input + j);
            s0 += v * load16(w0 + j);
            s1 += v * load16(w1 + j);
            s2 += v * load16(w2 + j);
            s3 += v * load16(w3 + j);
        }
        float4 sums = (float4)(sum16(s0), sum16(s1), sum16(s2), sum16(s3));
        for (; j < n; j++)
            sums += loadf(input, j) * (float4)(loadf(w0, j), loadf(w1, j), loadf(w2, j), loadf(w3, j));

        const float row_sums[4] = {sums.x, sums.y, sums.z, sums.w};
        for (int q = 0; q < 4; q++)
            if (row + q * quarter < rows) store(y, t * y_width + first_row + row + q * quarter, row_sums[q]);
    }
}
