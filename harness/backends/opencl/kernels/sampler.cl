// Picks a token without sorting. A token's key holds its score above its id, so keys are all different and
// in the order of the scores. Weights are integers, so their sums are exact in any order.
// `choose` is one work-group, in which each lane handles its own subset of the tokens.

#define EACH_TOKEN for (int id = get_local_id(0); id < n; id += LANES)
ACROSS_LANES(total_lanes, ulong, PLUS)
ACROSS_LANES(max_lanes, ulong, max)

__kernel void score(OUT float *scores, int n, IN real *logits, int start, IN uchar *seen, float penalty,
                    float temperature) {
    EACH_ELEMENT
    const float logit = loadf(logits, start + i);
    scores[i] = (seen[i] ? (logit > 0 ? logit / penalty : logit * penalty) : logit) / temperature;
}

// The weight of the tokens whose keys are `lowest` or more.
ulong weight_from(ulong lowest, IN ulong *keys, IN ulong *weights, int n, __local ulong *shared) {
    ulong sum = 0;
    EACH_TOKEN sum += keys[id] >= lowest ? weights[id] : 0;
    return total_lanes(sum, shared);
}

// The key at which the running weight, from the best token down, reaches `goal`. It is found bit by bit.
ulong key_reaching(ulong goal, IN ulong *keys, IN ulong *weights, int n, int id_bits, __local ulong *shared) {
    ulong key = 0;
    for (int bit = 31 + id_bits; bit >= 0; bit--) {
        const ulong higher = key | (ulong)1 << bit;
        key = weight_from(higher, keys, weights, n, shared) >= goal ? higher : key;
    }
    return key;
}

__kernel void most_likely(OUT int *token, int n, IN float *scores, OUT ulong *keys, int id_bits) {
    __local ulong shared[LANES];
    ulong best = 0;
    EACH_TOKEN {
        const uint bits = as_uint(scores[id]);
        keys[id] = (ulong)(bits >> 31 ? ~bits : bits | 0x80000000) << id_bits | id;
        best = max(best, keys[id]);
    }
    best = max_lanes(best, shared);
    if (get_local_id(0) == 0) *token = best & (((ulong)1 << id_bits) - 1);
}

// Top-k, then top-p among what that kept, then a draw. `best` and `keys` come from `most_likely`, and
// `random_bits` is uniform over 32 bits.
__kernel void choose(OUT int *token, int n, IN float *scores, IN ulong *keys, int id_bits, IN int *best,
                     OUT ulong *weights, int top_k, float top_p, int random_bits) {
    __local ulong shared[LANES];
    EACH_TOKEN weights[id] = 1;
    ulong lowest = key_reaching(top_k, keys, weights, n, id_bits, shared);

    const float top = scores[clamp(*best, 0, n - 1)];
    EACH_TOKEN weights[id] = (ulong)(exp(scores[id] - top) * 0x1p36f);
    ulong kept = weight_from(lowest, keys, weights, n, shared);
    const ulong enough = top_p < 1 ? min((ulong)(top_p * kept), kept) : kept;
    lowest = key_reaching(enough, keys, weights, n, id_bits, shared);

    kept = weight_from(lowest, keys, weights, n, shared);
    const ulong drawn = 1 + mul_hi(kept, (ulong)(uint)random_bits << 32);
    const ulong key = key_reaching(drawn, keys, weights, n, id_bits, shared);
    if (get_local_id(0) == 0) *token = key & (((ulong)1 << id_bits) - 1);
}
