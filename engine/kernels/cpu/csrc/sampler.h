/* engine/sampling/reference.py for one row, without sorting. A token's weight is its unnormalised
 * probability. Top-k and top-p each find a floor, the lowest logit that they keep, by bisection. */
#pragma once
#include "simd.h"

/* A row of logits, padded to whole segments. A token whose logit is below `floor` has no weight. */
typedef struct {
    float *logits, *weights;
    int length;
    float floor, peak;
} row_t;

INLINE vec kept_weights(const row_t *row, int i, float floor, int count_only) {
    return choose((bits)(AT(row->logits + i) >= floor), count_only ? splat(1) : AT(row->weights + i), splat(0));
}

INLINE float segment_weight(const row_t *row, int start) {
    vec sum = splat(0);
    for (int i = start; i < start + SEGMENT; i += LANES) sum += kept_weights(row, i, row->floor, 0);
    return sum_lanes(sum);
}

static double total_weight(const row_t *row) {
    double total = 0;
    for (int start = 0; start < row->length; start += SEGMENT) total += segment_weight(row, start);
    return total;
}

/* Raises the floor as far as still keeps the `wanted` weight, or with `count_only` that many tokens.
 * Both bounds of the bisection snap to actual logits, so it ends as soon as none lies between them. */
INLINE void raise_floor(row_t *row, double wanted, int count_only) {
    const vec lowest = splat(-INFINITY);
    for (float ceiling = row->peak; row->floor < ceiling;) {
        float middle = 0.5f * row->floor + 0.5f * ceiling;
        if (!(middle > row->floor)) middle = ceiling;
        vec mass = splat(0), minus_above = lowest, below = lowest;
        for (int i = 0; i < row->length; i += LANES) {
            vec x = AT(row->logits + i);
            mass += kept_weights(row, i, middle, count_only);
            minus_above = maximum(minus_above, choose((bits)(x >= middle), -x, lowest));
            below = maximum(below, choose((bits)(x >= middle), lowest, x));
        }
        if (sum_lanes(mass) >= wanted) row->floor = -max_lane(minus_above);
        else ceiling = max_lane(below);
    }
}

/* Inverse CDF: the last kept token with at most `target` of weight before it. */
static int token_at(const row_t *row, double target) {
    int found = 0;
    double before = 0, before_found = 0;
    for (int start = 0; start < row->length && before <= target; start += SEGMENT) {
        float weight = segment_weight(row, start);
        if (weight > 0) found = start, before_found = before;
        before += weight;
    }
    for (int i = found, end = found + SEGMENT; i < end && before_found <= target; i++)
        if (row->logits[i] >= row->floor && row->weights[i] > 0) found = i, before_found += row->weights[i];
    return found;
}

static int sample_row(const float *logits, int vocabulary, const sample_request_t *request, float *scratch) {
    const int length = CEIL_DIV(vocabulary, SEGMENT) * SEGMENT;
    row_t row = {scratch, scratch + length, length, 0, request->peak};
    memcpy(row.logits, logits, sizeof(float) * vocabulary);
    for (int i = vocabulary; i < length; i++) row.logits[i] = -INFINITY;
    vec minus_least = splat(-row.peak);
    for (int i = 0; i < length; i += LANES) {
        vec x = AT(row.logits + i);
        AT(row.weights + i) = exp2_negative((x - row.peak) * (float)(LOG2_E / request->temperature));
        minus_least = maximum(minus_least, choose((bits)(x > -INFINITY), -x, minus_least));
    }
    row.floor = -max_lane(minus_least);
    if (request->top_k > 0 && request->top_k < vocabulary) raise_floor(&row, request->top_k, 1);
    if (request->top_p < 1) raise_floor(&row, request->top_p * total_weight(&row), 0);
    return token_at(&row, request->uniform * total_weight(&row));
}
