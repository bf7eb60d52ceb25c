// Steps that sum over a group of `size` channels. One work-group does one group at one position.

#define EACH_GROUP \
    __local float shared[LANES]; \
    const int lane = get_local_id(0), start = get_group_id(0) * size, column = start % n;
#define EACH_CHANNEL for (int j = lane; j < size; j += LANES)

float load_either(IN real *p, int i, int wide) {
    return wide ? ((IN float *)p)[i] : loadf(p, i);
}

// LayerNorm and GroupNorm. If `wide`, x, weight and bias are float.
__kernel void norm(OUT real *y, int n, int size, IN real *x, IN real *weight, IN real *bias, float eps,
                   int wide) {
    EACH_GROUP
    float sum = 0, squares = 0;
    EACH_CHANNEL sum += load_either(x, start + j, wide);
    const float mean = sum_lanes(sum, shared) / size;
    EACH_CHANNEL {
        const float centred = load_either(x, start + j, wide) - mean;
        squares += centred * centred;
    }
    const float scale = rsqrt(sum_lanes(squares, shared) / size + eps);
    EACH_CHANNEL {
        const float z = (load_either(x, start + j, wide) - mean) * scale;
        store(y, start + j, z * load_either(weight, column + j, wide) + load_either(bias, column + j, wide));
    }
}

__kernel void unit_length(OUT real *y, int n, int size, IN real *x) {
    EACH_GROUP
    float squares = 0;
    EACH_CHANNEL squares += loadf(x, start + j) * loadf(x, start + j);
    squares = sum_lanes(squares, shared);
    const float scale = rsqrt(squares < 1e-24f ? 1e-24f : squares);
    EACH_CHANNEL store(y, start + j, loadf(x, start + j) * scale);
}

__kernel void bonus_weight(OUT real *y, int n, int size, IN real *r, IN real *k, IN real *r_k) {
    EACH_GROUP
    float sum = 0;
    EACH_CHANNEL sum += (float)(load(r, start + j) * load(k, start + j) * load(r_k, column + j));
    sum = sum_lanes(sum, shared);
    if (lane == 0) store(y, get_group_id(0), sum);
}
