/* A mixture of experts: rows are copied into one group for each expert, multiplied group by group,
 * and added back in the order of their scores. So no row's result depends on the others. */
#pragma once
#include "quantized.h"

/* Picks the row's top-k experts and their routing weights. Overwrites the router's scores. */
static void route_row(const op_t *op, size_t row) {
    float *scores = op->in + row * op->in_width, peak = -INFINITY, all = 0, chosen = 0;
    route_t *routes = op->routes + row * op->count;
    for (int e = 0; e < op->in_width; e++) peak = MAX(peak, scores[e]);
    for (int e = 0; e < op->in_width; e++) all += scores[e] = expf(scores[e] - peak);
    for (int i = 0; i < op->count; i++) {
        int best = 0;
        for (int e = 1; e < op->in_width; e++)
            if (scores[e] > scores[best]) best = e;
        routes[i] = (route_t){.expert = best, .weight = scores[best]};
        chosen += scores[best];
        scores[best] = -1;
    }
    for (int i = 0; i < op->count; i++) routes[i].weight /= op->normalized ? chosen : all;
}

/* Gives each route its place among the grouped rows. */
static void sort_routes(const op_t *op, int rows) {
    int32_t *starts = op->starts, count = rows * op->count;
    memset(starts, 0, (op->experts + 1) * sizeof *starts);
    for (int i = 0; i < count; i++) op->routes[i].place = starts[op->routes[i].expert + 1]++;
    for (int e = 0; e < op->experts; e++) starts[e + 1] += starts[e];
    for (int i = 0; i < count; i++) op->routes[i].place += starts[op->routes[i].expert];
}

static void gather_row(const op_t *op, size_t row) {
    const size_t width = op->in_width;
    for (int i = 0; i < op->count; i++)
        memcpy(op->out + op->routes[row * op->count + i].place * width, op->in + row * width, 4 * width);
}

static void combine_row(const op_t *op, size_t row) {
    const size_t width = op->in_width;
    float *total = op->out + row * width;
    for (int i = 0; i < op->count; i++) {
        const route_t route = op->routes[row * op->count + i];
        for (size_t d = 0; d < width; d++) total[d] += route.weight * op->in[route.place * width + d];
    }
}

/* The operation, narrowed to one expert's matrix and rows. */
static op_t expert_op(const op_t *op, int expert) {
    const size_t first = op->starts[expert];
    op_t one = *op;
    one.weight = ((void **)op->weight)[expert];
    one.in += first * op->in_width;
    one.out += first * op->out_width;
    one.prepared += first * op->prepared_bytes;
    one.starts = NULL;
    return one;
}

static int expert_rows(const op_t *op, int expert) { return op->starts[expert + 1] - op->starts[expert]; }
