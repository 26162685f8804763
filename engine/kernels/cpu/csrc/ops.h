/* The operations that work a row at a time, and the table of one instruction set's kernels. */
#include "attention/items.h"
#include "experts.h"
#include "recurrent.h"
#include "sampler.h"

#define ITEM_ROWS 16

INLINE void normalize(const float *in, float *out, const float *scale, int width, float eps, int add) {
    vec squares = splat(0);
    int i = 0;
    for (; i + LANES <= width; i += LANES)
        squares = fmadd(AT(in + i), AT(in + i), squares);
    float sum = sum_lanes(squares);
    for (; i < width; i++) sum += in[i] * in[i];
    float inverse = 1 / sqrtf(sum / width + eps);
    for (i = 0; i < width; i++) out[i] = add ? out[i] + in[i] * inverse * scale[i] : in[i] * inverse * scale[i];
}

/* Rotates the row's queries and keys in place. */
static void rope_row(const op_t *op, const step_t *s, int row) {
    const int head_dim = s->head_dim, half = op->size / 2;
    const int heads = MIN(s->heads + s->kv_heads, op->in_width / head_dim);
    const float *cosines = op->rotary + (size_t)s->positions[row] * op->size, *sines = cosines + half;
    float *qkv = op->in + (size_t)row * op->in_width;
    for (int head = 0; head < heads; head++) {
        float *x = qkv + head * head_dim, *y = x + half;
        for (int d = 0; d < half; d++) {
            float first = x[d], second = y[d];
            x[d] = first * cosines[d] - second * sines[d];
            y[d] = second * cosines[d] + first * sines[d];
        }
    }
}

/* Stores a key or a value, `stride` items apart. In 8 bits it has a scale, as in rounding.py. */
INLINE void store_vector(const step_t *s, char *half, size_t slot, size_t first, size_t stride,
                         const float *x, int dtype) {
    const int head_dim = s->head_dim;
    if (size_of(dtype) > 1) {
        for (int d = 0; d < head_dim; d++) store_one(half, first + d * stride, x[d], dtype);
        return;
    }
    const float limit = dtype == INT8 ? 127 : 448;
    char *scales = half + s->block_size * head_dim;
    float peak = 0;
#pragma omp simd reduction(max : peak)
    for (int d = 0; d < head_dim; d++) peak = MAX(peak, fabsf(x[d]));
    store_one(scales, slot, MAX(peak / limit, 1e-30f), BFLOAT16);
    const float scale = load_one(scales, slot, BFLOAT16);
    char codes[head_dim];
    for (int d = 0; d < head_dim; d++) store_one(codes, d, MAX(MIN(x[d] / scale, limit), -limit), dtype);
    for (int d = 0; d < head_dim; d++) half[first + d * stride] = codes[d];
}

INLINE void write_kv_row(const op_t *op, const step_t *s, int row, int dtype) {
    const int head_dim = s->head_dim, block_size = s->block_size;
    const float *qkv = op->in + (size_t)row * op->in_width;
    const int place = s->slots[op->group * s->rows + row];
    const size_t slot = place % block_size;
    for (int head = 0; head < s->kv_heads; head++) {
        char *block = head_block(s, op, place / block_size, head);
        const float *key = s->latent ? qkv : qkv + (s->heads + head) * head_dim;
        store_vector(s, block, slot, slot, block_size, key, dtype);
        if (s->latent) return;
        store_vector(s, block + keys_bytes(s), slot, slot * head_dim, 1, key + s->kv_heads * head_dim, dtype);
    }
}

static int rows_of(const op_t *op, const step_t *s) { return op->sampled_only ? s->sampled : s->rows; }

static void run_row(const op_t *op, const step_t *s, size_t row) {
    float *in = op->in + row * op->in_width, *out = op->out + row * op->out_width;
    switch (op->kind) {
    case EMBED:
        if (op->prepared_bytes) dequantize_row(op, s->tokens[row], out);
        else unpack_row(op, s->tokens[row], out, s->dtype);
        break;
    case MULTIPLY:
        for (int i = 0; i < op->out_width; i++) out[i] *= op->factor;
        break;
    case NORM: normalize(in, out, op->weight, op->in_width, op->eps, 0); break;
    case ADD_NORM: normalize(in, out, op->weight, op->in_width, op->eps, 1); break;
    case NORM_HEADS:
        for (int at = 0; at < op->count * op->size; at += op->size)
            normalize(in + op->first + at, in + op->first + at, (const float *)op->weight + at, op->size, op->eps, 0);
        break;
    case SPLIT_HEADS: split_heads(op, row, rows_of(op, s)); break;
    case JOIN_HEADS: join_heads(op, row, rows_of(op, s)); break;
    case SIGMOID_GATE:
    case SILU_GATE: gate_row(op, row); break;
    case ROUTE: route_row(op, row); break;
    case GATHER: gather_row(op, row); break;
    case COMBINE: combine_row(op, row); break;
    case SELECT: memcpy(out, op->in + (size_t)s->sampled_rows[row] * op->in_width, 4 * op->in_width); break;
    case ROPE: rope_row(op, s, row); break;
    case WRITE_KV:
        if (op->rotary) rope_row(op, s, row); /* fused with the ROPE before it */
#define WRITE(type) write_kv_row(op, s, row, type)
        WITH_KV_DTYPE(s->kv_dtype, WRITE)
    }
}

static int is_matmul(const op_t *op) {
    return op->kind == LINEAR || op->kind == LINEAR_ADD || op->kind == GATED;
}

static int items_for(const op_t *op, const step_t *s, int rows) {
    if (op->kind == ATTENTION) return attention_items(s);
    if (op->kind == CAUSAL_CONV) return conv_items(s);
    if (op->kind == DELTA_RULE) return delta_items(s);
    if (op->kind == SORT) return 1;
    if (is_matmul(op)) return op->prepared_bytes ? quantized_items(op, rows) : matmul_items(op, rows);
    return CEIL_DIV(rows, op->kind == LORA_SHRINK ? TILE_ROWS : ITEM_ROWS);
}

static int by_expert(const op_t *op) { return op->starts && op->kind != SORT && op->kind != SPLIT_HEADS; }

static int count_items(const op_t *op, const step_t *s) {
    if (!by_expert(op)) return items_for(op, s, rows_of(op, s));
    int items = 0;
    for (int e = 0; e < op->experts; e++) {
        if (!expert_rows(op, e)) continue;
        const op_t one = expert_op(op, e);
        items += items_for(&one, s, expert_rows(op, e));
    }
    return items;
}

static void run_rows(const op_t *op, const step_t *s, int rows, int item, float *scratch) {
    if (op->kind == ATTENTION) attention_item(op, s, item, scratch);
    else if (op->kind == CAUSAL_CONV) conv_item(op, s, item);
    else if (op->kind == DELTA_RULE) delta_item(op, s, item);
    else if (op->kind == SORT) sort_routes(op, rows);
    else if (op->kind == LORA_SHRINK) lora_shrink(op, item * TILE_ROWS, MIN(rows, (item + 1) * TILE_ROWS), s->dtype);
    else if (is_matmul(op)) (op->prepared_bytes ? quantized_item : matmul_item)(op, rows, item, s->dtype);
    else
        for (int row = item * ITEM_ROWS; row < MIN(rows, (item + 1) * ITEM_ROWS); row++) {
            if (op->kind == PREPARE) prepare_row(op, row, rows);
            else run_row(op, s, row);
        }
}

static void run_item(const op_t *op, const step_t *s, int item, float *scratch) {
    if (!by_expert(op)) return run_rows(op, s, rows_of(op, s), item, scratch);
    for (int e = 0;; e++) {
        if (!expert_rows(op, e)) continue;
        const op_t one = expert_op(op, e);
        const int items = items_for(&one, s, expert_rows(op, e));
        if (item < items) return run_rows(&one, s, expert_rows(op, e), item, scratch);
        item -= items;
    }
}

const isa_t ISA = {LANES, scratch_floats, count_items, run_item, sample_row};
