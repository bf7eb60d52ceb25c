// y = x · wᵀ for GPUs. A work-group computes one element: its lanes read neighbouring weights, and add up in
// local memory. Neighbouring groups share a row of w. The arguments are as in the CPU kernel.

__kernel void product(OUT real *y, IN real *x, IN real *w, int n, int rows, int first_row, int y_width,
                      int x_start, int x_width, int positions) {
    __local float shared[LANES];
    const int lane = get_local_id(0), row = get_group_id(0) / positions, t = get_group_id(0) % positions;
    IN real *weights = w + (size_t)row * n, *input = x + t * x_width + x_start;

    float sum = 0;
    for (int j = lane; j < n; j += LANES) sum += loadf(input, j) * loadf(weights, j);
    sum = sum_lanes(sum, shared);
    if (lane == 0) store(y, t * y_width + first_row + row, sum);
}
