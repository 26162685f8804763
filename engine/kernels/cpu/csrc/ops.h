/* The operations that work a row at a time, and the table of one instruction set's kernels. */
#include "attention.h"
#include "experts.h"
#include "sampler.h"

#define ITEM_ROWS 16

static void normalize(const float *in, float *out, const float *scale, int width, float eps) {
    vec squares = splat(0);
    int i = 0;
    for (; i + LANES <= width; i += LANES)
        squares = fmadd(AT(in + i), AT(in + i), squares);
    float sum = sum_lanes(squares);
    for (; i < width; i++) sum += in[i] * in[i];
    float inverse = 1 / sqrtf(sum / width + eps);
    for (i = 0; i < width; i++) out[i] = in[i] * inverse * scale[i];
}

/* Rotates the row's queries and keys in place. */
static void rope_row(const op_t *op, const step_t *s, int row) {
    const int head_dim = s->head_dim, half = head_dim / 2;
    const float *cosines = op->rotary + (size_t)s->positions[row] * head_dim, *sines = cosines + half;
    float *qkv = op->in + (size_t)row * op->in_width;
    for (int head = 0; head < s->heads + s->kv_heads; head++) {
        float *x = qkv + head * head_dim, *y = x + half;
        for (int d = 0; d < half; d++) {
            float first = x[d], second = y[d];
            x[d] = first * cosines[d] - second * sines[d];
            y[d] = second * cosines[d] + first * sines[d];
        }
    }
}

INLINE void write_kv_row(const op_t *op, const step_t *s, int row, int dtype) {
    const int head_dim = s->head_dim, block_size = s->block_size;
    const float *qkv = op->in + (size_t)row * op->in_width;
    const size_t slot = s->slots[row] % block_size;
    for (int head = 0; head < s->kv_heads; head++) {
        char *block = head_block(s, op, s->slots[row] / block_size, head);
        const float *key = qkv + (s->heads + head) * head_dim, *value = key + s->kv_heads * head_dim;
        for (int d = 0; d < head_dim; d++) store_one(block, d * block_size + slot, key[d], dtype);
        for (int d = 0; d < head_dim; d++) store_one(block, (block_size + slot) * head_dim + d, value[d], dtype);
    }
}

static void run_row(const op_t *op, const step_t *s, size_t row) {
    switch (op->kind) {
    case EMBED:
        unpack_row(op, s->tokens[row], op->out + row * op->out_width, s->dtype);
        break;
    case NORM:
        normalize(op->in + row * op->in_width, op->out + row * op->out_width, op->weight, op->in_width, op->eps);
        break;
    case NORM_HEADS:
        for (int at = 0; at < op->count * s->head_dim; at += s->head_dim) {
            float *head = op->in + row * op->in_width + at;
            normalize(head, head, (const float *)op->weight + at, s->head_dim, op->eps);
        }
        break;
    case ROUTE: route_row(op, row); break;
    case GATHER: gather_row(op, row); break;
    case COMBINE: combine_row(op, row); break;
    case SELECT:
        memcpy(op->out + row * op->out_width, op->in + (size_t)s->sampled_rows[row] * op->in_width,
               sizeof(float) * op->in_width);
        break;
    case ROPE: rope_row(op, s, row); break;
    case WRITE_KV:
        if (op->rotary) rope_row(op, s, row); /* fused with the ROPE before it */
#define WRITE(type) write_kv_row(op, s, row, type)
        WITH_DTYPE(s->dtype, WRITE)
    }
}

static int is_matmul(const op_t *op) {
    return op->kind == LINEAR || op->kind == LINEAR_ADD || op->kind == GATED;
}

static int rows_of(const op_t *op, const step_t *s) { return op->sampled_only ? s->sampled : s->rows; }

static int count_items(const op_t *op, const step_t *s) {
    if (op->kind == ATTENTION) return attention_items(s);
    if (op->kind == SORT) return 1;
    if (is_matmul(op)) return op->starts ? grouped_items(op) : matmul_items(op, rows_of(op, s));
    return CEIL_DIV(rows_of(op, s), op->kind == LORA_SHRINK ? TILE_ROWS : ITEM_ROWS);
}

static void run_item(const op_t *op, const step_t *s, int item, float *scratch) {
    int rows = rows_of(op, s);
    if (op->kind == ATTENTION) attention_item(op, s, item, scratch);
    else if (op->kind == SORT) sort_routes(op, rows);
    else if (op->kind == LORA_SHRINK) lora_shrink(op, item * TILE_ROWS, MIN(rows, (item + 1) * TILE_ROWS), s->dtype);
    else if (op->starts) grouped_item(op, item, s->dtype);
    else if (is_matmul(op)) matmul_item(op, rows, item, s->dtype);
    else
        for (int row = item * ITEM_ROWS; row < MIN(rows, (item + 1) * ITEM_ROWS); row++) run_row(op, s, row);
}

const isa_t ISA = {LANES, scratch_floats, count_items, run_item, sample_row};
