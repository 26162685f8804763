/* Causal, grouped-query attention over the paged KV cache, with an online softmax.
 *
 * Keys are taken in tiles that start at multiples of KEY_TILE, and each query's sums run in key
 * order. A key that a query may not see has a weight of exactly 0. So a token's result is the same
 * whether it is one of many in a prompt or alone in a decode step. */
#pragma once
#include "floats.h"
#include "integers.h"

/* Attends `tokens` consecutive rows of one sequence, for the query heads of one KV head. */
static void attend_rows(const step_t *s, const op_t *op, const int32_t *table, int row, int tokens,
                        int kv_head, float *scratch) {
    const int group = s->heads / s->kv_heads, head_dim = s->head_dim;
    const int position = s->positions[row], keys = position + tokens;
    const state_t t = carve_state(s, tokens * group, op->count, scratch);
    const float scale = op->factor ? LOG2_E * op->factor : LOG2_E / sqrtf(head_dim), *sinks = op->bias;
    const int span = group * head_dim; /* of a token's queries */
    const float *in = op->in + (size_t)row * op->in_width + kv_head * span;
    float *out = op->out + (size_t)row * op->out_width + kv_head * group * t.value_dim;
    for (int token = 0, r = 0; token < tokens; token++, in += op->in_width) {
        for (int i = 0; i < span; i += 16) {
            __builtin_prefetch(in + 4 * op->in_width + i);
            __builtin_prefetch(out + (size_t)token * op->out_width + i, 0, 2);
        }
        for (int head = 0; head < group; head++, r++) {
            if (s->kv_dtype == INT8) round_query(&t, r, in + head * head_dim, scale);
            else place_query(&t, r, in + head * head_dim, scale);
            t.peaks[r] = -1e30f; /* finite, because a sliding window may mask the whole first tile */
        }
    }
    memset(t.outputs, 0, sizeof(float) * t.count * t.width);
    memset(t.totals, 0, sizeof(float) * t.count * LANES);

    int in_cache = t.count <= 2 * TILE_ROWS && s->block_size % KEY_GROUP == 0 && head_dim == t.width && !s->latent;
    const int oldest = t.window ? MAX(0, position + 1 - t.window) : 0;
    for (int first = oldest / KEY_TILE * KEY_TILE; first < keys; first += KEY_TILE) {
        int count = MIN(KEY_TILE, keys - first), visible = position + 1 - first;
        view_t view;
        if (t.scales) gather_scales(s, op, table, kv_head, first, count, t.scales);
        if (s->kv_dtype == INT8) {
            interleave_tile(s, op, table, kv_head, first, keys, &t);
            attend_in_integers(&t, count, visible);
        } else if (in_cache) {
            view = view_in_cache(s, op, table, kv_head, first, keys);
#define IN_CACHE(type) attend_tile(&t, &view, count, visible, type, 1)
            WITH_FLOAT_KV_DTYPE(s->kv_dtype, IN_CACHE)
        } else {
#define COPY(type) view = view_in_scratch(s, op, table, kv_head, first, count, &t, type)
            WITH_FLOAT_KV_DTYPE(s->kv_dtype, COPY)
            attend_in_scratch(&t, &view, count, visible);
        }
    }

    for (int token = 0, r = 0; token < tokens; token++, out += op->out_width)
        for (int head = 0; head < group; head++, r++) {
            float total = sum_lanes(((vec *)t.totals)[r]), *restrict place = out + head * t.value_dim;
            if (sinks) total += exp2f(sinks[kv_head * group + head] * LOG2_E - t.peaks[r]);
            const float inverse = 1 / total, *sums = t.outputs + (size_t)r * t.width;
            for (ptrdiff_t d = 0; d < t.value_dim; d++) place[d] = sums[d] * inverse;
        }
}

static int sequence_items(const step_t *s, int sequence) {
    return CEIL_DIV(s->row_starts[sequence + 1] - s->row_starts[sequence], item_tokens(s)) * s->kv_heads;
}

static int attention_items(const step_t *s) {
    int items = 0;
    for (int i = 0; i < s->sequences; i++) items += sequence_items(s, i);
    return items;
}

static void attention_item(const op_t *op, const step_t *s, int item, float *scratch) {
    int sequence = 0;
    while (item >= sequence_items(s, sequence)) item -= sequence_items(s, sequence++);
    int pieces = sequence_items(s, sequence) / s->kv_heads;
    int row = s->row_starts[sequence] + item % pieces * item_tokens(s);
    int tokens = MIN(item_tokens(s), s->row_starts[sequence + 1] - row);
    const int32_t *table = s->tables + s->table_starts[op->group * (s->sequences + 1) + sequence];
    attend_rows(s, op, table, row, tokens, item / pieces, scratch);
}
