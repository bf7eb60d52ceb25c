__kernel void trial(__global float *x) {
    x[get_global_id(0)] += 1;
}
