/* A mixture of experts: rows are copied into one group for each expert, multiplied group by group,
 * and added back in the order of their scores. So no row's result depends on the others. */
#pragma once
#include "quantized.h"

static int highest(const float *values, int count) {
    int best = 0;
    for (int i = 1; i < count; i++)
        if (values[i] > values[best]) best = i;
    return best;
}

/* Rules out the experts of all but the top groups. A group is ranked by the sum of its best two. */
static void keep_top_groups(const op_t *op, float *ranks) {
    const int size = op->in_width / op->groups;
    float sums[op->groups];
    for (int g = 0; g < op->groups; g++) {
        float best = -INFINITY, second = -INFINITY;
        for (const float *rank = ranks + g * size; rank < ranks + (g + 1) * size; rank++)
            second = MAX(second, MIN(best, *rank)), best = MAX(best, *rank);
        sums[g] = best + second;
    }
    for (int i = 0; i < op->top_groups; i++) sums[highest(sums, op->groups)] = -INFINITY;
    for (int e = 0; e < op->in_width; e++)
        if (sums[e / size] != -INFINITY) ranks[e] = -INFINITY;
}

/* Picks the row's top-k experts and their weights, as `RouterSpec` says. Overwrites the router's logits. */
static void route_row(const op_t *op, size_t row) {
    const int count = op->in_width;
    const float *bias = op->bias;
    float *scores = op->in + row * count, ranks[count], all = bias ? 1 : 0, chosen = 0;
    const float peak = scores[highest(scores, count)];
    route_t *routes = op->routes + row * op->count;
    for (int e = 0; e < count; e++) {
        if (bias) ranks[e] = (scores[e] = 1 / (1 + expf(-scores[e]))) + bias[e];
        else all += ranks[e] = scores[e] = expf(scores[e] - peak);
    }
    if (op->top_groups < op->groups) keep_top_groups(op, ranks);
    for (int i = 0; i < op->count; i++) {
        const int best = highest(ranks, count), place = best - op->first;
        routes[i] = (route_t){.expert = place >= 0 && place < op->experts ? place : -1, .weight = scores[best]};
        chosen += scores[best];
        ranks[best] = -INFINITY;
    }
    for (int i = 0; i < op->count; i++)
        routes[i].weight = routes[i].weight / (op->normalized ? chosen + 1e-20f : all) * op->factor;
}

#define EACH_ROUTE(from, to)                                                                              \
    for (route_t *route = op->routes + (from) * op->count; route < op->routes + (to) * op->count; route++) \
        if (route->expert >= 0)

/* Gives each route its place among the grouped rows. */
static void sort_routes(const op_t *op, int rows) {
    int32_t *starts = op->starts;
    memset(starts, 0, (op->experts + 1) * sizeof *starts);
    EACH_ROUTE(0, rows) route->place = starts[route->expert + 1]++;
    for (int e = 0; e < op->experts; e++) starts[e + 1] += starts[e];
    EACH_ROUTE(0, rows) route->place += starts[route->expert];
}

static void gather_row(const op_t *op, size_t row) {
    const size_t width = op->in_width;
    EACH_ROUTE(row, row + 1) memcpy(op->out + route->place * width, op->in + row * width, 4 * width);
}

static void combine_row(const op_t *op, size_t row) {
    const size_t width = op->in_width;
    float *total = op->out + row * width;
    EACH_ROUTE(row, row + 1) {
        const float weight = route->weight, *result = op->in + route->place * width;
        for (size_t d = 0; d < width; d++) total[d] += weight * result[d];
    }
}

/* Groups the rows' heads by head, so that each is multiplied as an expert's rows are. */
static void split_heads(const op_t *op, size_t row, size_t rows) {
    const size_t size = op->out_width;
    for (int head = 0; !row && head <= op->experts; head++) op->starts[head] = head * rows;
    for (int head = 0; head < op->experts; head++)
        memcpy(op->out + (head * rows + row) * size, op->in + row * op->in_width + head * size, 4 * size);
}

static void join_heads(const op_t *op, size_t row, size_t rows) {
    const size_t size = op->in_width;
    for (size_t head = 0; head < op->out_width / size; head++)
        memcpy(op->out + row * op->out_width + head * size, op->in + (head * rows + row) * size, 4 * size);
}

/* The operation, narrowed to one expert's matrix and rows. */
static op_t expert_op(const op_t *op, int expert) {
    const size_t first = op->starts[expert];
    op_t one = *op;
    one.weight = ((void **)op->weight)[expert];
    if (op->bias) one.bias = ((void *const *)op->bias)[expert];
    one.in += first * op->in_width;
    one.out += first * op->out_width;
    one.prepared += first * op->prepared_bytes;
    one.starts = NULL;
    return one;
}

static int expert_rows(const op_t *op, int expert) { return op->starts[expert + 1] - op->starts[expert]; }
