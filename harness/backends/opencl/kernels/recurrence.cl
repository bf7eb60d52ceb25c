// The recurrences. One work-item owns one channel's part of the state, and takes it through every position.
// If `traced`, the state after each position is also written to `history`.

#define EACH_STATE_CHANNEL \
    const int c = get_global_id(0); \
    if (c >= n) return;

// RWKV-4. The state's rows a, b and p stand for the numerator a·exp(p) and the denominator b·exp(p).
__kernel void wkv4(OUT real *y, OUT float *state, OUT float *history, int traced, int n, int positions,
                   IN real *key, IN real *value, IN float *decay, IN float *first) {
    EACH_STATE_CHANNEL
    float a = state[c], b = state[n + c], p = state[2 * n + c];
    for (int t = 0; t < positions; t++) {
        const float k = loadf(key, t * n + c), v = loadf(value, t * n + c);
        const float boosted = first[c] + k, aged = p - decay[t * n + c];
        // Both weights are divided by the larger one, so one of them is exactly 1.
        float lesser = exp(-fabs(p - boosted));
        float past = p < boosted ? lesser : 1, now = p < boosted ? 1 : lesser;
        store(y, t * n + c, (past * a + now * v) / (past * b + now));

        lesser = exp(-fabs(aged - k));
        past = aged < k ? lesser : 1;
        now = aged < k ? 1 : lesser;
        a = past * a + now * v;
        b = past * b + now;
        p = aged < k ? k : aged;
        if (traced) {
            history[3 * t * n + c] = a;
            history[(3 * t + 1) * n + c] = b;
            history[(3 * t + 2) * n + c] = p;
        }
    }
    state[c] = a;
    state[n + c] = b;
    state[2 * n + c] = p;
}

// RWKV-5 and 6, with state[head][key][value]. Decay and bonus have one value per head, or per channel if
// `by_channel`. The bonus is the same at every position, so only its first row is read.
__kernel void wkv5(OUT float *y, OUT float *state, OUT float *history, int traced, int n, int positions,
                   int size, IN real *receptance, IN real *key, IN real *value, IN float *decay,
                   IN float *bonus, int by_channel) {
    EACH_STATE_CHANNEL
    const int head = c / size, start = head * size, decays = by_channel ? n : n / size;
    for (int t = 0; t < positions; t++) {
        const float v = loadf(value, t * n + c);
        float sum = 0;
        for (int j = start; j < start + size; j++) {
            const int at = j * size + c - start, own = by_channel ? j : head;
            const float learned = loadf(key, t * n + j) * v, old = state[at];
            sum += loadf(receptance, t * n + j) * (bonus[own] * learned + old);
            state[at] = decay[t * decays + own] * old + learned;
            if (traced) history[(size_t)t * n * size + at] = state[at];
        }
        y[t * n + c] = sum;
    }
}

// RWKV-7, with state[head][value][key].
__kernel void wkv7(OUT real *y, OUT float *state, OUT float *history, int traced, int n, int positions,
                   int size, IN real *receptance, IN real *key, IN real *value, IN float *decay,
                   IN real *forgotten, IN real *rate) {
    EACH_STATE_CHANNEL
    OUT float *row = state + c * size;
    const int whole = size / 8 * 8;
    for (int t = 0; t < positions; t++) {
        const int start = t * n + c / size * size;
        IN real *r = receptance + start, *k = key + start, *kk = forgotten + start, *a = rate + start;
        IN float *w = decay + start;
        const float v = loadf(value, t * n + c);

        float8 sums = 0;
        for (int j = 0; j < whole; j += 8) sums += vload8(0, row + j) * load8(kk + j);
        float recalled = sum8(sums);
        for (int j = whole; j < size; j++) recalled += row[j] * loadf(kk, j);

        sums = 0;
        for (int j = 0; j < whole; j += 8) {
            const float8 s = vload8(0, row + j) * vload8(0, w + j) - recalled * (load8(kk + j) * load8(a + j))
                             + v * load8(k + j);
            vstore8(s, 0, row + j);
            sums += s * load8(r + j);
        }
        float sum = sum8(sums);
        for (int j = whole; j < size; j++) {
            row[j] = row[j] * w[j] - recalled * (loadf(kk, j) * loadf(a, j)) + v * loadf(k, j);
            sum += row[j] * loadf(r, j);
        }
        store(y, t * n + c, sum);
        if (traced)
            for (int j = 0; j < size; j++) history[((size_t)t * n + c) * size + j] = row[j];
    }
}
