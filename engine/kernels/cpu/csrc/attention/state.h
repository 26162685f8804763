/* What attention in floats and in integers share: an item's state, and the online softmax. */
#pragma once
#include "../simd.h"

#define KEY_TILE 64
#define KEY_VECTORS (KEY_TILE / LANES)
#define ITEM_QUERIES 192
#define MAX_VECTORS 4 /* the widest tile of sums */

/* One item's queries, which share a KV head, and their running state. floats.h and integers.h
 * each lay out `queries`, `keys` and `values` in their own way. */
typedef struct {
    int count, group, head_dim, value_dim;
    int width;  /* head_dim padded to whole tiles */
    int window; /* the most keys that a query sees, or 0 */
    float *queries, *weights, *outputs, *totals, *peaks, *rescales, *keys, *values;
    float *scales; /* of the tile's keys, then of its values; NULL unless the cache has 8 bits */
} state_t;

static int value_dim(const step_t *s) { return s->latent ? s->latent : s->head_dim; }

static int padded_width(const step_t *s) {
    return CEIL_DIV(s->head_dim, MAX_VECTORS * LANES) * MAX_VECTORS * LANES;
}

static int item_tokens(const step_t *s) { return MAX(1, ITEM_QUERIES / (s->heads / s->kv_heads)); }

static size_t max_queries(const step_t *s) {
    return CEIL_DIV(MAX(ITEM_QUERIES, s->heads / s->kv_heads), 8 * TILE_ROWS) * 8 * TILE_ROWS;
}

static size_t scratch_floats(const step_t *s) {
    return max_queries(s) * (2 * padded_width(s) + KEY_TILE + LANES + 2) + 2 * KEY_TILE * (padded_width(s) + 1);
}

static state_t carve_state(const step_t *s, int count, int window, float *scratch) {
    state_t t = {count, s->heads / s->kv_heads, s->head_dim, value_dim(s), padded_width(s), window};
    size_t capacity = max_queries(s);
    t.queries = scratch;
    t.weights = t.queries + capacity * t.width;
    t.outputs = t.weights + capacity * KEY_TILE;
    t.totals = t.outputs + capacity * t.width;
    t.peaks = t.totals + capacity * LANES;
    t.rescales = t.peaks + capacity;
    t.keys = t.rescales + capacity;
    t.values = t.keys + KEY_TILE * t.width;
    t.scales = size_of(s->kv_dtype) == 1 ? t.values + KEY_TILE * t.width : NULL;
    return t;
}

/* Of one head's keys in one block, and as many for its values. 8-bit codes have scales after them. */
INLINE size_t keys_bytes(const step_t *s) {
    const size_t size = size_of(s->kv_dtype);
    return s->block_size * (s->head_dim * size + (size == 1 ? size_of(BFLOAT16) : 0));
}

/* One head of one block: its keys, then its values unless they are part of the keys. */
INLINE char *head_block(const step_t *s, const op_t *op, int block, int kv_head) {
    return (char *)op->weight + ((size_t)block * s->kv_heads + kv_head) * (s->latent ? 1 : 2) * keys_bytes(s);
}

/* Of a tile's `count` keys, the first token sees `visible`. The n rows from `row` on skip the keys that
 * none of them can see. */
#define SEEN(n) MIN(count, visible + (row + n - 1) / t->group)

INLINE int vectors_for(int rows) { return rows * MAX_VECTORS <= SUM_REGISTERS ? MAX_VECTORS : 2; }

INLINE void widen(float *out, const char *in, int count, int dtype) {
    int i = 0;
    for (; i + LANES <= count; i += LANES) AT(out + i) = load(in + i * size_of(dtype), dtype);
    for (; i < count; i++) out[i] = load_one(in, i, dtype);
}

static void gather_scales(const step_t *s, const op_t *op, const int32_t *table, int kv_head, int first,
                          int count, float *scales) {
    for (int key = 0, run; key < count; key += run) {
        const int slot = (first + key) % s->block_size;
        const char *in = head_block(s, op, table[(first + key) / s->block_size], kv_head) +
                         s->block_size * s->head_dim + slot * size_of(BFLOAT16);
        run = MIN(count - key, s->block_size - slot);
        widen(scales + key, in, run, BFLOAT16);
        widen(scales + KEY_TILE + key, in + keys_bytes(s), run, BFLOAT16);
    }
    for (int key = count; key < KEY_TILE; key++) scales[KEY_TILE + key] = 0;
}

/* Turns the tile's scores into weights. The first token sees `visible` keys, and each next token
 * one more. Masking replaces a score, because the cache's unused slots may hold NaN. */
static void online_softmax(const state_t *t, int visible) {
    const int count = t->count, group = t->group;
    float *weights = t->weights, *peaks = t->peaks, *rescales = t->rescales;
    for (int r = 0; r < count; r++) {
        vec *scores = (vec *)(weights + r * KEY_TILE);
        if (t->scales) UNROLLED for (int v = 0; v < KEY_VECTORS; v++) scores[v] *= AT(t->scales + v * LANES);
        if (visible < KEY_TILE) {
            float seen = visible + r / group;
            UNROLLED for (int v = 0; v < KEY_VECTORS; v++)
                scores[v] = choose((bits)(LANE_INDEX + (float)(v * LANES) < seen), scores[v], splat(-INFINITY));
        }
        if (t->window && visible + r / group > t->window) {
            float expired = visible + r / group - t->window;
            UNROLLED for (int v = 0; v < KEY_VECTORS; v++)
                scores[v] = choose((bits)(LANE_INDEX + (float)(v * LANES) < expired), splat(-INFINITY), scores[v]);
        }
        vec top = splat(peaks[r]);
        UNROLLED for (int v = 0; v < KEY_VECTORS; v++) top = maximum(top, scores[v]);
        float peak = max_lane(top);
        rescales[r] = peaks[r] - peak;
        peaks[r] = peak;
    }
    for (int r = 0; r < count; r += LANES) AT(rescales + r) = exp2_negative(AT(rescales + r));
    vec *totals = (vec *)t->totals;
    for (int r = 0; r < count; r++) {
        vec *scores = (vec *)(weights + r * KEY_TILE), total = totals[r] * rescales[r], peak = splat(peaks[r]);
        UNROLLED for (int v = 0; v < KEY_VECTORS; v++) total += scores[v] = exp2_negative(scores[v] - peak);
        totals[r] = total;
        if (t->scales) UNROLLED for (int v = 0; v < KEY_VECTORS; v++) scores[v] *= AT(t->scales + KEY_TILE + v * LANES);
    }
}
