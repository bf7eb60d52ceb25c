// Measure how fast a device can read and multiply. These kernels share no code with the matmuls.

// A work-group adds up four runs of `length` vectors at once, in the way that a matmul reads rows.
__kernel void read_memory(OUT uint *sums, IN uint8 *values, int length) {
    IN uint8 *own = values + get_group_id(0) * 4 * length;
    uint8 sum = 0;
    for (int j = get_local_id(0); j < length; j += LANES)
        sum += own[j] + own[length + j] + own[2 * length + j] + own[3 * length + j];
    const uint4 pairs = sum.lo + sum.hi;
    sums[get_global_id(0)] = pairs.x + pairs.y + pairs.z + pairs.w;
}

// 128 operations a round, in eight chains that do not wait for each other.
__kernel void multiply_add(OUT float *sums, float one, float step, int rounds) {
    const float8 start = (float8)(0, 1, 2, 3, 4, 5, 6, 7) + (float)(get_global_id(0) % 8);
    float8 a = start, b = a + 8, c = b + 8, d = c + 8, e = d + 8, f = e + 8, g = f + 8, h = g + 8;
    for (int round = 0; round < rounds; round++) {
        a = a * one + step, b = b * one + step, c = c * one + step, d = d * one + step;
        e = e * one + step, f = f * one + step, g = g * one + step, h = h * one + step;
    }
    sums[get_global_id(0)] = sum8(a + b + c + d + e + f + g + h);
}
