/* Attention over an int8 cache, in integer dot products.
 *
 * A query is rounded to int8, and its weights for each tile of keys to uint8. Neither depends on
 * another query, or on a key that it may not see. A tile is copied to scratch in fours:
 *   keys    [dimension / 4][key][4], each raised by 128
 *   values  [key / 4][dimension][4] */
#pragma once
#include "../bytes.h"
#include "state.h"

/* Without VNNI, half a lane sums 32 weights times their values in 16 bits. That fits if the weights add
 * up to 258 at most, and rounding them adds at most 16. */
#define WEIGHTS_TOTAL 240.0f

typedef struct {
    int32_t start; /* minus what raising the keys will add */
    float scale;
    int8_t codes[];
} query_t;

/* They overwrite the first of the row's weights in float32. */
typedef struct __attribute__((may_alias)) {
    uint8_t codes[KEY_TILE];
    float scale;
} weights_t;

INLINE query_t *query_at(const state_t *t, size_t row) { return (query_t *)(t->queries + row * t->width); }
INLINE weights_t *weights_at(const state_t *t, size_t row) { return (weights_t *)(t->weights + row * KEY_TILE); }

/* As in activations.h, each pair's sum stays within 127 too, so that vpmaddubsw cannot saturate. */
static void round_query(const state_t *t, int row, const float *query, float scale) {
    const ptrdiff_t depth = t->head_dim;
    query_t *out = query_at(t, row);
    float range = MAX(1e-30f, fabsf(query[depth - 1]));
#pragma omp simd reduction(max : range)
    for (ptrdiff_t i = 0; i < depth / 2; i++) {
        const float first = query[2 * i], second = query[2 * i + 1];
        range = MAX(range, MAX(fabsf(first + second), MAX(fabsf(first), fabsf(second))));
    }
    const float inverse = 127 / range;
    int total = 0;
    memset(out->codes + depth, 0, 4);
    for (ptrdiff_t d = 0; d < depth; d++) store_one(out->codes, d, query[d] * inverse, INT8);
    for (ptrdiff_t d = 0; d < depth; d++) total += out->codes[d];
    out->start = -128 * total;
    out->scale = range * scale / 127;
}

/* out[4 * i + j] = rows[j][i] ^ flip */
INLINE void interleave(char *out, const char *const *rows, ptrdiff_t count, char flip) {
    const char *const from[] = {rows[0], rows[1], rows[2], rows[3]};
    ptrdiff_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        const bits fours = load_uint8(from[0] + i) | load_uint8(from[1] + i) << 8 |
                           load_uint8(from[2] + i) << 16 | load_uint8(from[3] + i) << 24;
        AT(out + 4 * i) = (vec)(fours ^ (uint8_t)flip * 0x01010101u);
    }
    for (; i < count; i++)
        for (int j = 0; j < 4; j++) out[4 * i + j] = from[j][i] ^ flip;
}

/* Copies `count` keys of one block, and prefetches as many bytes from `ahead`. */
INLINE void interleave_keys(char *out, const char *keys, ptrdiff_t count, ptrdiff_t depth, ptrdiff_t stride,
                            const char *ahead) {
    for (; depth >= 4; depth -= 4, keys += 4 * stride, out += 4 * KEY_TILE, ahead += 4 * count) {
        for (ptrdiff_t line = 0; line < 4 * count; line += 64) __builtin_prefetch(ahead + line);
        interleave(out, (const char *[]){keys, keys + stride, keys + 2 * stride, keys + 3 * stride}, count, -128);
    }
    const char *last = keys + (depth - 1) * stride;
    if (depth) interleave(out, (const char *[]){keys, MIN(keys + stride, last), last, last}, count, -128);
}

/* Copies the tile that starts at key `first`, of `keys` keys. The last dimension and the last key are
 * repeated to fill their fours, where they are multiplied by 0. */
static void interleave_tile(const step_t *s, const op_t *op, const int32_t *table, int kv_head, int first,
                            int keys, const state_t *t) {
    const ptrdiff_t count = MIN(KEY_TILE, keys - first), depth = s->head_dim, size = s->block_size;
    const ptrdiff_t width = t->width, half = keys_bytes(s);
    const char *values[KEY_TILE + 3], *next_keys[KEY_TILE];
    for (int key = 0, run; key < count; key += run) {
        const int slot = (first + key) % s->block_size, next = MIN(first + key + KEY_TILE, keys - 1);
        const char *block = head_block(s, op, table[(first + key) / s->block_size], kv_head);
        const char *ahead = head_block(s, op, table[next / s->block_size], kv_head);
        __builtin_prefetch(ahead + size * depth), __builtin_prefetch(ahead + half + size * depth); /* the scales */
        run = MIN(count - key, size - slot);
        for (ptrdiff_t i = 0, at = slot * depth; i < run; i++, at += depth)
            values[key + i] = block + half + at, next_keys[key + i] = ahead + at;
        if (run == 16) interleave_keys((char *)t->keys + 4 * key, block + slot, 16, depth, size, values[key]);
        else interleave_keys((char *)t->keys + 4 * key, block + slot, run, depth, size, values[key]);
    }
    for (int i = 0; i < 3; i++) values[count + i] = values[count - 1];
    char *out = (char *)t->values;
    for (ptrdiff_t key = 0; key < count; key += 4, out += 4 * width) {
        for (ptrdiff_t line = 0; line < 4 * depth; line += 64) __builtin_prefetch(next_keys[key] + line);
        interleave(out, values + key, depth, 0);
    }
}

INLINE void score_integers(const state_t *t, int row, int rows, int count) {
    const int vectors = vectors_for(rows);
    const query_t *queries[TILE_ROWS];
    UNROLLED for (int r = 0; r < rows; r++) queries[r] = query_at(t, row + r);
    for (int key = 0; key < count; key += vectors * LANES) {
        bits dots[TILE_ROWS][MAX_VECTORS];
        const char *keys = (const char *)t->keys + 4 * key;
        EACH_SUM(rows, vectors) dots[r][v] = splat_bits(queries[r]->start);
        for (ptrdiff_t d = 0, depth = t->head_dim; d < depth; d += 4, keys += 4 * KEY_TILE) {
#define QUERY_CODES(r) splat_bits(*(const any_int32 *)(queries[r]->codes + d))
#define KEY_CODES(v) (bits)AT(keys + 4 * v * LANES)
#define ADD_SCORE(r, v, query, key) dots[r][v] = add_wide_dot(dots[r][v], key, query)
            EACH_PRODUCT(bits, rows, QUERY_CODES, vectors, KEY_CODES, ADD_SCORE)
        }
        float *scores = t->weights + row * KEY_TILE + key, scales[TILE_ROWS];
        UNROLLED for (int r = 0; r < rows; r++) scales[r] = queries[r]->scale;
        EACH_SUM(rows, vectors) AT(scores + r * KEY_TILE + v * LANES) = to_floats(dots[r][v]) * scales[r];
    }
}

/* It takes two passes over the rows, which the CPU overlaps better than one long chain for each row. */
static void round_weights(const state_t *t) {
    const int count = t->count;
    float totals[count];
    for (int r = 0; r < count; r++) {
        const vec *weights = (const vec *)weights_at(t, r);
        vec sums = weights[0];
        UNROLLED for (int v = 1; v < KEY_VECTORS; v++) sums += weights[v];
        __m128 parts[LANES / 4];
        memcpy(parts, &sums, sizeof sums);
        __m128 four = parts[0] + parts[1];
        UNROLLED for (int i = 2; i < LANES / 4; i++) four += parts[i];
        four += _mm_movehdup_ps(four);
        totals[r] = _mm_max_ss(_mm_max_ss(four, _mm_movehl_ps(four, four)), _mm_set_ss(1e-30f))[0];
    }
    for (int r = 0; r < count; r++) {
        weights_t *out = weights_at(t, r);
        const float inverse = WEIGHTS_TOTAL / totals[r];
        UNROLLED for (int key = 0; key < KEY_TILE; key += 2 * LANES) {
            const float *weights = (const float *)out + key;
            store_bytes(out->codes + key, AT(weights) * inverse, AT(weights + LANES) * inverse);
        }
        out->scale = totals[r] * (1 / WEIGHTS_TOTAL);
    }
}

INLINE void mix_integers(const state_t *t, int row, int rows, int count) {
    const int vectors = vectors_for(rows);
    const size_t width = t->width;
    const char *codes = (const char *)weights_at(t, row);
    for (int d = 0; d < t->head_dim; d += vectors * LANES) {
        bits dots[TILE_ROWS][MAX_VECTORS];
        const char *values = (const char *)t->values + 4 * d;
        EACH_SUM(rows, vectors) dots[r][v] = (bits){0};
        for (ptrdiff_t key = 0; key < count; key += 4, values += 4 * width) {
#define WEIGHTS_OF(r) splat_bits(*(const any_int32 *)(codes + 4 * r * KEY_TILE + key))
#define VALUE_CODES(v) (bits)AT(values + 4 * v * LANES)
#define ADD_VALUE(r, v, weight, value) dots[r][v] = add_dot(dots[r][v], weight, value)
            EACH_PRODUCT(bits, rows, WEIGHTS_OF, vectors, VALUE_CODES, ADD_VALUE)
        }
        float *outputs = t->outputs + row * width + d;
        UNROLLED for (int r = 0; r < rows; r++, outputs += width) {
            const vec scale = splat(weights_at(t, row + r)->scale), rescale = splat(t->rescales[row + r]);
            UNROLLED for (int v = 0; v < vectors; v++) {
                const vec dot = to_floats(VNNI ? dots[r][v] : add_pairs(dots[r][v]));
                AT(outputs + v * LANES) = fmadd(dot, scale, AT(outputs + v * LANES) * rescale);
            }
        }
    }
}

static void attend_in_integers(const state_t *t, int count, int visible) {
#define SCORE_INTEGERS(n) score_integers(t, row, n, SEEN(n))
#define MIX_INTEGERS(n) mix_integers(t, row, n, SEEN(n))
    for (int row = 0; row < t->count; row += TILE_ROWS) WITH_ROWS(t->count - row, SCORE_INTEGERS)
    online_softmax(t, visible);
    round_weights(t);
    for (int row = 0; row < t->count; row += TILE_ROWS) WITH_ROWS(t->count - row, MIX_INTEGERS)
}
