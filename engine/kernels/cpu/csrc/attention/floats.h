/* Attention in float32, over a cache of any float type. */
#pragma once
#include "state.h"

#define KEY_GROUP 16 /* keys that are contiguous in a tile's view */

/* One tile of keys ([dimension][key]) and values ([key][dimension]), in the cache or in scratch. */
typedef struct {
    const char *keys[KEY_TILE / KEY_GROUP], *values[KEY_TILE / KEY_GROUP];
    const char *next_keys[KEY_TILE / KEY_GROUP]; /* the next tile's keys, to prefetch */
    size_t key_stride, value_stride; /* bytes */
} view_t;

/* The queries of a tile of rows are interleaved: [tile][dimension][row]. */
INLINE void place_query(const state_t *t, int row, const float *query, float scale) {
    float *place = t->queries + row / TILE_ROWS * TILE_ROWS * t->head_dim + row % TILE_ROWS;
#pragma GCC unroll 8
    for (ptrdiff_t d = 0; d < t->head_dim; d++) place[d * TILE_ROWS] = query[d] * scale;
}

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

INLINE void mix_rows(const state_t *t, const view_t *view, int row, int rows, int count, int dtype,
                     int in_cache) {
    const int vectors = vectors_for(rows);
    const size_t width = t->width, stride = view->value_stride;
    const float *weights = t->weights + row * KEY_TILE;
    for (int d = 0; d < t->value_dim; d += vectors * LANES) {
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

INLINE void attend_tile(const state_t *t, const view_t *view, int count, int visible, int dtype, int in_cache) {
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
        if (s->latent) {
            const float *latents = keys + (head_dim - s->latent) * KEY_GROUP;
            for (ptrdiff_t i = 0; i < run; i++)
                for (ptrdiff_t d = 0; d < s->latent; d++) values[i * width + d] = latents[d * KEY_GROUP + i];
            continue;
        }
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
