/* engine/sampling/reference.py for one row, without sorting: top-k and top-p each find a floor by bisection. */
#pragma once
#include "simd.h"

/* Over a row that is padded to whole stretches. A token below `floor` has no weight. */
typedef struct {
    float *logits, *weights;
    int length;
    float floor, peak;
} row_t;

INLINE vec kept_weights(const row_t *row, int i, float floor, int count_only) {
    return choose((bits)(AT(row->logits + i) >= floor), count_only ? splat(1) : AT(row->weights + i), splat(0));
}

INLINE float stretch_weight(const row_t *row, int start) {
    vec sum = splat(0);
    for (int i = start; i < start + STRETCH; i += LANES) sum += kept_weights(row, i, row->floor, 0);
    return sum_lanes(sum);
}

static double total_weight(const row_t *row) {
    double total = 0;
    for (int start = 0; start < row->length; start += STRETCH) total += stretch_weight(row, start);
    return total;
}

/* Raises the floor as far as keeps the wanted weight, or number. Both ends of the bisection move to
 * real logits, so it ends as soon as none is left between them. */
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

/* The last token that has a weight, and no more than `target` of weight before it. */
static int token_at(const row_t *row, double target) {
    int found = 0;
    double before = 0, before_found = 0;
    for (int start = 0; start < row->length && before <= target; start += STRETCH) {
        float weight = stretch_weight(row, start);
        if (weight > 0) found = start, before_found = before;
        before += weight;
    }
    for (int i = found, end = found + STRETCH; i < end && before_found <= target; i++)
        if (row->logits[i] >= row->floor && row->weights[i] > 0) found = i, before_found += row->weights[i];
    return found;
}

static int sample_row(const float *logits, int vocabulary, const sample_request_t *draw, float *scratch) {
    const int length = CEIL_DIV(vocabulary, STRETCH) * STRETCH;
    row_t row = {scratch, scratch + length, length, 0, draw->peak};
    memcpy(row.logits, logits, sizeof(float) * vocabulary);
    for (int i = vocabulary; i < length; i++) row.logits[i] = -INFINITY;
    vec minus_least = splat(-row.peak);
    for (int i = 0; i < length; i += LANES) {
        vec x = AT(row.logits + i);
        AT(row.weights + i) = exp2_negative((x - row.peak) * (float)(LOG2_E / draw->temperature));
        minus_least = maximum(minus_least, choose((bits)(x > -INFINITY), -x, minus_least));
    }
    row.floor = -max_lane(minus_least);
    if (draw->top_k > 0 && draw->top_k < vocabulary) raise_floor(&row, draw->top_k, 1);
    if (draw->top_p < 1) raise_floor(&row, draw->top_p * total_weight(&row), 0);
    return token_at(&row, draw->uniform * total_weight(&row));
}
