/* Gated DeltaNet: a causal convolution, the delta rule, and gates. Tokens are taken in one by one and
 * the state is float32, so no result depends on where a chunk ends. state_shape.py has the layout. */
#pragma once
#include "attention/state.h"
#include "matmul.h"

#define ITEM_CHANNELS 256
#define DELTA_TOKENS 48
#define STRIP_VECTORS (LANES / 4) /* as many as leave the sums in registers */

/* out[i] = x[i] * sigmoid(gates[i * step]), or times SiLU. */
INLINE void apply_gates(const float *x, const float *gates, int step, float *out, int count, int silu) {
    int i = 0;
#define GATE(lanes)                                                                  \
    {                                                                                \
        vec value = {0}, gate = splat(*gates);                                       \
        memcpy(&value, x + i, 4 * (lanes));                                          \
        if (step) memcpy(&gate, gates + i, 4 * (lanes));                             \
        value = times_sigmoid(silu ? value * gate : value, gate);                    \
        memcpy(out + i, &value, 4 * (lanes));                                        \
    }
    for (; i + LANES <= count; i += LANES) GATE(LANES)
    if (i < count) GATE(count - i)
}

static void gate_row(const op_t *op, size_t row) {
    apply_gates(op->in + row * op->in_width + op->first, op->gates + row * op->size, op->size > 1,
                op->out + row * op->out_width, op->out_width, op->kind == SILU_GATE);
}

static int share_channels(const state_shape_t *t) {
    return 2 * t->key_heads * t->key_dim + t->value_heads * t->value_dim;
}

/* The float at `index` of one KV head's share of a state. */
static float *state_at(const op_t *op, const step_t *s, const state_ref_t *state, int kv_head, int index) {
    const int32_t *pages = s->tables + state->table + op->group * s->state.pages;
    return (float *)head_block(s, op, pages[index / s->state.page_floats], kv_head) + index % s->state.page_floats;
}

/* Reads or writes a run of a state's floats, which may cross pages. */
static void copy_state(const op_t *op, const step_t *s, const state_ref_t *state, int kv_head, int index,
                       float *floats, int count, int write) {
    for (int done = 0, piece; done < count; done += piece) {
        piece = MIN(count - done, s->state.page_floats - (index + done) % s->state.page_floats);
        float *stored = state_at(op, s, state, kv_head, index + done);
        memcpy(write ? stored : floats + done, write ? floats + done : stored, 4 * piece);
    }
}

static int conv_items(const step_t *s) {
    return s->sequences * s->kv_heads * CEIL_DIV(share_channels(&s->state), ITEM_CHANNELS);
}

/* Some channels of one sequence. */
static void conv_item(const op_t *op, const step_t *s, int item) {
    const state_shape_t *t = &s->state;
    const int channels = share_channels(t), parts = CEIL_DIV(channels, ITEM_CHANNELS), kept = t->conv_width - 1;
    const int sequence = item / parts / s->kv_heads, kv_head = item / parts % s->kv_heads;
    const int first = item % parts * ITEM_CHANNELS, count = MIN(ITEM_CHANNELS, channels - first);
    const int column = kv_head * channels + first, stored = t->value_heads * t->key_dim * t->value_dim + first;
    const state_ref_t *state = s->states + s->state_starts[sequence], *end = s->states + s->state_starts[sequence + 1];
    float before[kept + 1][ITEM_CHANNELS], *inputs[kept + 1], sums[ITEM_CHANNELS]; /* oldest first */
    int row = state->row;
    for (int i = 0; i < kept; i++) {
        inputs[i] = before[i];
        if (s->positions[row]) copy_state(op, s, state, kv_head, stored + i * channels, before[i], count, 0);
        else memset(before[i], 0, sizeof *before);
    }
    while (++state < end) {
        for (; row < state->row; row++) {
            inputs[kept] = op->in + (size_t)row * op->in_width + column;
            memset(sums, 0, sizeof sums);
            for (int i = 0; i <= kept; i++) {
                const float *weights = (const float *)op->bias + (size_t)i * op->in_width + column;
                for (int c = 0; c < count; c++) sums[c] = fmaf(weights[c], inputs[i][c], sums[c]);
            }
            apply_gates(sums, sums, 1, op->out + (size_t)row * op->out_width + column, count, 0);
            memmove(inputs, inputs + 1, kept * sizeof *inputs);
        }
        for (int i = 0; i < kept; i++) copy_state(op, s, state, kv_head, stored + i * channels, inputs[i], count, 1);
    }
}

INLINE float dot(const float *x, const float *y, int size) {
    vec sums = splat(0);
    int i = 0;
    for (; i + LANES <= size; i += LANES) sums = fmadd(AT(x + i), AT(y + i), sums);
    float sum = sum_lanes(sums);
    for (; i < size; i++) sum += x[i] * y[i];
    return sum;
}

static void scale_to_length(const float *x, float *out, int size, float length) {
    const float factor = length / sqrtf(dot(x, x, size) + 1e-6f);
    for (int i = 0; i < size; i++) out[i] = x[i] * factor;
}

/* One token, as one head sees it. */
typedef struct {
    const float *query, *key, *value;
    float decay, beta, query_dot_key, *out;
} delta_token_t;

/* A head's matrix, and the tokens that it takes in next. */
typedef struct {
    int key_dim, count;
    float *const *from, *const *to; /* the matrix's rows before and after, which may be the same */
    const delta_token_t *tokens;
} delta_t;

/* Updates `vectors` vectors of the matrix's columns, of `lanes` lanes each. Between two tokens they
 * stay in the L1 cache, and one pass both writes the first token and reads for the second. */
INLINE void delta_columns(const delta_t *d, int first, int vectors, int lanes) {
#define GET(p) ({ vec got = {0}; memcpy(&got, (p) + first + v * LANES, 4 * lanes); got; })
#define PUT(p, value) ({ vec put = value; memcpy((p) + first + v * LANES, &put, 4 * lanes); })
#define EACH_ITEM for (int i = 0; i < key_dim; i++) UNROLLED for (int v = 0; v < vectors; v++)
#define READ(x) recalled[v] = fmadd(splat(key[i]), x, recalled[v]), read[v] = fmadd(splat(query[i]), x, read[v])
#define UPDATED(x) fmadd(splat(written_key[i]), change[v], decay * x)
    const int key_dim = d->key_dim;
    const float *key = d->tokens->key, *query = d->tokens->query;
    vec strip[key_dim][STRIP_VECTORS], recalled[STRIP_VECTORS] = {0}, read[STRIP_VECTORS] = {0}, change[STRIP_VECTORS];
    EACH_ITEM strip[i][v] = GET(d->from[i]), READ(strip[i][v]);
    for (const delta_token_t *token = d->tokens;;) {
        const vec decay = splat(token->decay);
        const float *written_key = key;
        UNROLLED for (int v = 0; v < vectors; v++) {
            change[v] = (GET(token->value) - decay * recalled[v]) * token->beta;
            PUT(token->out, decay * read[v] + change[v] * token->query_dot_key);
            recalled[v] = read[v] = splat(0);
        }
        if (++token == d->tokens + d->count) {
            EACH_ITEM PUT(d->to[i], UPDATED(strip[i][v]));
            return;
        }
        key = token->key, query = token->query;
        EACH_ITEM strip[i][v] = UPDATED(strip[i][v]), READ(strip[i][v]);
    }
}

static void delta_tile(const delta_t *d, int value_dim) {
    const int wide = STRIP_VECTORS * LANES;
    int at = 0;
    for (; at + wide <= value_dim; at += wide) delta_columns(d, at, STRIP_VECTORS, LANES);
    for (; at < value_dim; at += LANES) delta_columns(d, at, 1, MIN(LANES, value_dim - at));
}

/* `query` and `key` are room for the token's. */
static delta_token_t delta_token(const op_t *op, const step_t *s, size_t row, int head, float *query, float *key) {
    const state_shape_t *t = &s->state;
    const int key_dim = t->key_dim, heads = s->kv_heads * t->value_heads, in_share = head % t->value_heads;
    const int key_head = in_share / (t->value_heads / t->key_heads);
    const float *qkv = op->in + row * op->in_width + head / t->value_heads * share_channels(t);
    const float *gates = op->gates + row * 2 * heads, *rates = op->bias;
    const float step = gates[heads + head] + rates[heads + head];
    scale_to_length(qkv + key_head * key_dim, query, key_dim, 1 / sqrtf(key_dim));
    scale_to_length(qkv + (t->key_heads + key_head) * key_dim, key, key_dim, 1);
    return (delta_token_t){
        query, key,
        .value = qkv + 2 * t->key_heads * key_dim + in_share * t->value_dim,
        .decay = expf(rates[head] * (MAX(step, 0) + log1pf(expf(-fabsf(step))))),
        .beta = 1 / (1 + expf(-gates[head])),
        .query_dot_key = dot(query, key, key_dim),
        .out = op->out + row * op->out_width + head * t->value_dim,
    };
}

static int delta_items(const step_t *s) { return s->sequences * s->kv_heads * s->state.value_heads; }

/* One value head of one sequence. */
static void delta_item(const op_t *op, const step_t *s, int item) {
    const int key_dim = s->state.key_dim, value_dim = s->state.value_dim, per_share = s->state.value_heads;
    const int sequence = item / (s->kv_heads * per_share), head = item % (s->kv_heads * per_share);
    const state_ref_t *state = s->states + s->state_starts[sequence], *end = s->states + s->state_starts[sequence + 1];
    float *from[key_dim], *to[key_dim], zeros[value_dim], vectors[DELTA_TOKENS][2][key_dim];
    delta_token_t tokens[DELTA_TOKENS];
#define MATRIX_ROW(i) state_at(op, s, state, head / per_share, (head % per_share * key_dim + i) * value_dim)
    int row = state->row;
    memset(zeros, 0, sizeof zeros);
    for (int i = 0; i < key_dim; i++) from[i] = s->positions[row] ? MATRIX_ROW(i) : zeros;
    while (++state < end) {
        for (int i = 0; i < key_dim; i++) to[i] = MATRIX_ROW(i);
        do {
            const delta_t d = {key_dim, MIN(DELTA_TOKENS, state->row - row), from, to, tokens};
            for (int i = 0; i < d.count; i++) tokens[i] = delta_token(op, s, row++, head, vectors[i][0], vectors[i][1]);
            if (d.count) delta_tile(&d, value_dim);
            else for (int i = 0; i < key_dim; i++) memmove(to[i], from[i], sizeof zeros);
            memcpy(from, to, sizeof to);
        } while (row < state->row);
    }
}
