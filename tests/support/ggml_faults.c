// Plants a fault beneath llama.cpp, where a backend is handed its graph. Load it with LD_PRELOAD.
//
//   GGML_FAULT="KIND OP NAME INDEX AMOUNT"
//
// NAME is that of the node or of its first source, or * for every node of that op. The variable is read at
// each graph. The backend's own kernels still run: a fault changes their parameters, their inputs or their
// result in the device's memory, and the rest of the model goes on from there.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ggml-backend.h"

typedef enum ggml_status (*compute_fn)(ggml_backend_t, struct ggml_cgraph *);

static char kind[32], op[32], name[64];
static int index_;
static float amount;

// Python loads the libraries after this one, and keeps their names to itself.
static void *found(const char *symbol) { return dlsym(dlopen(GGML_BASE, RTLD_NOW), symbol); }
#define GGML(function) ((__typeof__(&function))found(#function))

static bool is(const char *other) { return !strcmp(kind, other); }

static bool is_target(struct ggml_tensor *node) {
    bool named = !strcmp(name, "*") || !strcmp(name, node->name) || (node->src[0] && !strcmp(name, node->src[0]->name));
    bool in_prefill = node->ne[1] >= 32;
    return named && !strcmp(op, GGML(ggml_op_desc)(node)) && !(is("prefill-gain") && !in_prefill) &&
           !(is("decode-gain") && node->ne[1] > 1);
}

static void *read_all(struct ggml_tensor *tensor) {
    void *data = malloc(GGML(ggml_nbytes)(tensor));
    GGML(ggml_backend_tensor_get)(tensor, data, 0, GGML(ggml_nbytes)(tensor));
    return data;
}

static void write_all(struct ggml_tensor *tensor, void *data) {
    GGML(ggml_backend_tensor_set)(tensor, data, 0, GGML(ggml_nbytes)(tensor));
    free(data);
}

static void run(ggml_backend_t backend, struct ggml_cgraph *graph, int first, int end) {
    if (first == end) return;
    struct ggml_context *context = GGML(ggml_init)((struct ggml_init_params){1 << 20, NULL, true});
    struct ggml_cgraph *part = GGML(ggml_new_graph_custom)(context, 8192, false);
    for (int n = first; n < end; n++) GGML(ggml_graph_add_node)(part, GGML(ggml_graph_node)(graph, n));
    ((compute_fn)found("ggml_backend_graph_compute_async"))(backend, part);
    GGML(ggml_backend_synchronize)(backend);
    GGML(ggml_free)(context);
}

static void change_input(struct ggml_tensor *input) {
    float *values = read_all(input);
    size_t count = GGML(ggml_nbytes)(input) / sizeof(float);
    for (size_t n = 0; n < count; n++) {
        if (is("zero-input") || (is("short-sum") && n % input->ne[0] == (size_t)input->ne[0] - 1)) values[n] = 0;
        if (is("next-index")) ((int32_t *)values)[n] = (((int32_t *)values)[n] + 1) % (int)amount;
    }
    if (is("stray-write")) values[0] += 1;
    write_all(input, values);
}

static void change_result(struct ggml_tensor *node) {
    float *values = read_all(node);
    size_t count = GGML(ggml_nbytes)(node) / sizeof(float);
    for (size_t n = 0; n < count && strstr(kind, "gain"); n++) values[n] *= amount;
    if (is("last-value")) values[count - 1] = amount;
    write_all(node, values);
}

static void run_faulty(ggml_backend_t backend, struct ggml_cgraph *graph, int n) {
    struct ggml_tensor *node = GGML(ggml_graph_node)(graph, n), original = *node;
    if (is("abort")) GGML(ggml_abort)("kernel.c", 1, "the planted abort");
    if (is("hang")) pause();
    if (is("skip")) return;
    if (is("scale-parameter")) ((float *)node->op_params)[index_] *= amount;
    if (is("set-parameter")) node->op_params[index_] = (int32_t)amount;
    if (is("swap-inputs")) node->src[0] = original.src[1], node->src[1] = original.src[0];
    bool changes_input = is("zero-input") || is("short-sum") || is("next-index");
    void *kept = changes_input ? read_all(node->src[index_]) : NULL;
    if (changes_input) change_input(node->src[index_]);
    run(backend, graph, n, n + 1);
    *node = original;
    if (changes_input) write_all(node->src[index_], kept);
    if (is("stray-write")) change_input(node->src[index_]);
    if (strstr(kind, "gain") || is("last-value")) change_result(node);
}

enum ggml_status ggml_backend_graph_compute_async(ggml_backend_t backend, struct ggml_cgraph *graph) {
    const char *fault = getenv("GGML_FAULT");
    int count = GGML(ggml_graph_n_nodes)(graph), start = 0, computing = 0;
    if (fault && sscanf(fault, "%31s %31s %63s %d %f", kind, op, name, &index_, &amount) >= 3) {
        for (int n = 0; n < count; n++) computing += !GGML(ggml_graph_node)(graph, n)->view_src;
        for (int n = 0; n < count && !(is("fused-gain") && computing < 2); n++) {
            if (!is_target(GGML(ggml_graph_node)(graph, n))) continue;
            run(backend, graph, start, n);
            run_faulty(backend, graph, n);
            start = n + 1;
        }
    }
    if (!start) return ((compute_fn)found("ggml_backend_graph_compute_async"))(backend, graph);
    run(backend, graph, start, count);
    return GGML_STATUS_SUCCESS;
}
