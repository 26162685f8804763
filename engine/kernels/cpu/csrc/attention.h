/* Causal, grouped-query attention over the paged KV cache, with an online softmax.
 *
 * Keys are taken in tiles that start at multiples of KEY_TILE, and each query's sums run in key
 * order. A key that a query may not see has a weight of exactly 0. So a token's result is the same
 * whether it is one of many in a prompt or alone in a decode step. */
#pragma once
#include "simd.h"

#define KEY_TILE 64
#define KEY_GROUP 16 /* keys that are contiguous in a tile's view */
#define KEY_VECTORS (KEY_TILE / LANES)
#define ITEM_QUERIES 192
#define MAX_VECTORS 4 /* the widest tile of sums */

/* One tile of keys ([dimension][key]) and values ([key][dimension]), in the cache or in scratch. */
typedef struct {
    const char *keys[KEY_TILE / KEY_GROUP], *values[KEY_TILE / KEY_GROUP];
    const char *next_keys[KEY_TILE / KEY_GROUP]; /* the next tile's keys, to prefetch */
    size_t key_stride, value_stride; /* bytes */
} view_t;

/* One item's queries, which share a KV head, and their running state. The queries of a tile of
 * rows are interleaved: [tile][dimension][row]. */
typedef struct {
    int count, group, head_dim, width; /* width: head_dim padded to whole tiles */
    int window;                        /* the most keys that a query sees, or 0 */
    float *queries, *weights, *outputs, *totals, *peaks, *rescales, *keys, *values;
    float *scales; /* of the tile's keys, then of its values; NULL unless the cache has 8 bits */
} state_t;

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
    state_t t = {count, s->heads / s->kv_heads, s->head_dim, padded_width(s), window};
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

/* One head of one block: its keys, then its values. */
INLINE char *head_block(const step_t *s, const op_t *op, int block, int kv_head) {
    return (char *)op->weight + ((size_t)block * s->kv_heads + kv_head) * 2 * keys_bytes(s);
}

INLINE int vectors_for(int rows) { return rows * MAX_VECTORS <= SUM_REGISTERS ? MAX_VECTORS : 2; }

INLINE void score_rows(const state_t *t, const view_t *view, int row, int rows, int count, int dtype,
                       int in_cache) {
    const int vectors = vectors_for(rows);
    const size_t depth = t->head_dim, stride = view->key_stride;
    const float *queries = t->queries + row * depth;
    for (int key = 0; key < count; key += vectors * LANES) {
        vec sums[TILE_ROWS][MAX_VECTORS];
        const char *const *keys = view->keys + key / KEY_GROUP, *const *values = view->values + key / KEY_GROUP;
        EACH_SUM(rows, vectors) sums[r][v] = splat(0);
        for (size_t d = 0; d < depth; d++) {
            for (int g = 0; in_cache && g < vectors * LANES / KEY_GROUP; g++)
                __builtin_prefetch(values[g] + d * KEY_GROUP * size_of(dtype));
#define KEYS(v) load(keys[v * LANES / KEY_GROUP] + d * stride + v * LANES % KEY_GROUP * size_of(dtype), dtype)
            MULTIPLY_ADD(sums, rows, queries + d * TILE_ROWS, 1, vectors, KEYS)
        }
        float *weights = t->weights + row * KEY_TILE + key;
        EACH_SUM(rows, vectors) AT(weights + r * KEY_TILE + v * LANES) = sums[r][v];
    }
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

INLINE void mix_rows(const state_t *t, const view_t *view, int row, int rows, int count, int dtype,
                     int in_cache) {
    const int vectors = vectors_for(rows);
    const size_t width = t->width, stride = view->value_stride;
    const float *weights = t->weights + row * KEY_TILE;
    for (int d = 0; d < t->head_dim; d += vectors * LANES) {
        vec sums[TILE_ROWS][MAX_VECTORS];
        float *outputs = t->outputs + row * width + d;
        EACH_SUM(rows, vectors) sums[r][v] = AT(outputs + r * width + v * LANES) * t->rescales[row + r];
        for (ptrdiff_t key = 0; key < count;) {
            const char *values = view->values[key / KEY_GROUP] + d * size_of(dtype);
            const char *ahead = view->next_keys[key / KEY_GROUP] + d * size_of(dtype);
            ptrdiff_t end = in_cache ? MIN(count, key + KEY_GROUP) : count;
            for (; key < end; key++, values += stride, ahead += stride) {
                for (size_t at = 0; in_cache && at < vectors * LANES * size_of(dtype); at += 64)
                    __builtin_prefetch(ahead + at);
#define VALUES(v) load(values + v * LANES * size_of(dtype), dtype)
                MULTIPLY_ADD(sums, rows, weights + key, KEY_TILE, vectors, VALUES)
            }
        }
        EACH_SUM(rows, vectors) AT(outputs + r * width + v * LANES) = sums[r][v];
    }
}

/* The tile has `count` keys, of which the first token sees `visible`. Each tile of query rows skips
 * the keys that none of its rows can see. */
INLINE void attend_tile(const state_t *t, const view_t *view, int count, int visible, int dtype, int in_cache) {
#define SEEN(n) MIN(count, visible + (row + n - 1) / t->group)
#define SCORE(n) score_rows(t, view, row, n, SEEN(n), dtype, in_cache)
#define MIX(n) mix_rows(t, view, row, n, SEEN(n), dtype, in_cache)
    for (int row = 0; row < t->count; row += TILE_ROWS) WITH_ROWS(t->count - row, SCORE)
    online_softmax(t, visible);
    for (int row = 0; row < t->count; row += TILE_ROWS) WITH_ROWS(t->count - row, MIX)
}

/* Points into the KV cache at the tile that starts at key `first`, in a sequence of `keys` keys.
 * The block size must be a multiple of KEY_GROUP. */
static view_t view_in_cache(const step_t *s, const op_t *op, const int32_t *table, int kv_head,
                            int first, int keys) {
    size_t size = size_of(s->kv_dtype);
    view_t view = {.key_stride = s->block_size * size, .value_stride = s->head_dim * size};
    for (int g = 0; g < KEY_TILE / KEY_GROUP; g++) {
        int key = first + g * KEY_GROUP < keys ? first + g * KEY_GROUP : first, slot = key % s->block_size;
        const char *block = head_block(s, op, table[key / s->block_size], kv_head);
        view.keys[g] = block + slot * size;
        view.values[g] = block + keys_bytes(s) + slot * view.value_stride;
        int next = key + KEY_TILE < keys ? key + KEY_TILE : key;
        view.next_keys[g] = head_block(s, op, table[next / s->block_size], kv_head) +
                            next % s->block_size * view.value_stride;
    }
    return view;
}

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
}

/* Copies a tile to scratch as float32. The copy pays off for many queries, and suits any shape. */
INLINE view_t view_in_scratch(const step_t *s, const op_t *op, const int32_t *table, int kv_head,
                              int first, int count, const state_t *t, int dtype) {
    const size_t size = size_of(dtype), head_dim = s->head_dim, block_size = s->block_size, width = t->width;
    for (int key = 0, run; key < count; key += run) {
        int slot = (first + key) % block_size;
        run = MIN(MIN(count - key, (int)block_size - slot), KEY_GROUP - key % KEY_GROUP);
        const char *block = head_block(s, op, table[(first + key) / block_size], kv_head);
        float *keys = t->keys + key / KEY_GROUP * KEY_GROUP * head_dim + key % KEY_GROUP;
        float *values = t->values + key * width;
#define WIDEN_KEYS(n) \
    for (size_t d = 0; d < head_dim; d++) widen(keys + d * KEY_GROUP, block + (d * block_size + slot) * size, n, dtype)
        if (run == KEY_GROUP) WIDEN_KEYS(KEY_GROUP);
        else WIDEN_KEYS(run);
        block += keys_bytes(s) + slot * head_dim * size;
        if (head_dim == width) widen(values, block, run * head_dim, dtype);
        else
            for (int i = 0; i < run; i++) widen(values + i * width, block + i * head_dim * size, head_dim, dtype);
    }
    view_t view = {.key_stride = 4 * KEY_GROUP, .value_stride = 4 * width};
    for (int g = 0; g < KEY_TILE / KEY_GROUP; g++) {
        view.keys[g] = (const char *)(t->keys + g * KEY_GROUP * head_dim);
        view.values[g] = view.next_keys[g] = (const char *)(t->values + g * KEY_GROUP * width);
    }
    return view;
}

static void attend_in_scratch(const state_t *t, const view_t *view, int count, int visible) {
    attend_tile(t, view, count, visible, FLOAT32, 0);
}

/* Attends `tokens` consecutive rows of one sequence, for the query heads of one KV head. */
static void attend_rows(const step_t *s, const op_t *op, const int32_t *table, int row, int tokens,
                        int kv_head, float *scratch) {
    const int group = s->heads / s->kv_heads, head_dim = s->head_dim;
    const int position = s->positions[row], keys = position + tokens;
    const state_t t = carve_state(s, tokens * group, op->count, scratch);
    const float scale = LOG2_E / sqrtf(head_dim);
    const int span = group * head_dim; /* of a token's queries, and of its outputs */
    const float *in = op->in + (size_t)row * op->in_width + kv_head * span;
    float *out = op->out + (size_t)row * op->out_width + kv_head * span;
    for (int token = 0, r = 0; token < tokens; token++, in += op->in_width) {
        for (int i = 0; i < span; i += 16) {
            __builtin_prefetch(in + 4 * op->in_width + i);
            __builtin_prefetch(out + (size_t)token * op->out_width + i, 0, 2);
        }
        for (int head = 0; head < group; head++, r++) {
            float *place = t.queries + r / TILE_ROWS * TILE_ROWS * head_dim + r % TILE_ROWS;
#pragma GCC unroll 8
            for (ptrdiff_t d = 0; d < head_dim; d++) place[d * TILE_ROWS] = in[head * head_dim + d] * scale;
            t.peaks[r] = -1e30f; /* finite, because a sliding window may mask the whole first tile */
        }
    }
    memset(t.outputs, 0, sizeof(float) * t.count * t.width);
    memset(t.totals, 0, sizeof(float) * t.count * LANES);

    int in_cache = t.count <= 2 * TILE_ROWS && s->block_size % KEY_GROUP == 0 && head_dim == t.width;
    const int oldest = t.window ? MAX(0, position + 1 - t.window) : 0;
    for (int first = oldest / KEY_TILE * KEY_TILE; first < keys; first += KEY_TILE) {
        int count = MIN(KEY_TILE, keys - first), visible = position + 1 - first;
        view_t view;
        if (t.scales) gather_scales(s, op, table, kv_head, first, count, t.scales);
        if (in_cache) {
            view = view_in_cache(s, op, table, kv_head, first, keys);
#define IN_CACHE(type) attend_tile(&t, &view, count, visible, type, 1)
            WITH_KV_DTYPE(s->kv_dtype, IN_CACHE)
        } else {
#define COPY(type) view = view_in_scratch(s, op, table, kv_head, first, count, &t, type)
            WITH_KV_DTYPE(s->kv_dtype, COPY)
            attend_in_scratch(&t, &view, count, visible);
        }
    }

    for (int token = 0, r = 0; token < tokens; token++, out += op->out_width)
        for (int head = 0; head < group; head++, r++) {
            const float inverse = 1 / sum_lanes(((vec *)t.totals)[r]), *sums = t.outputs + (size_t)r * t.width;
            float *restrict place = out + head * head_dim;
            for (ptrdiff_t d = 0; d < head_dim; d++) place[d] = sums[d] * inverse;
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
    attend_rows(s, op, s->tables + s->table_starts[sequence], row, tokens, item / pieces, scratch);
}
