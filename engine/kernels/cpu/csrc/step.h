/* The plain data that Python hands over. The structures in native.py mirror these, field for field. */
#pragma once
#include <stddef.h>
#include <stdint.h>

enum dtype { FLOAT32, BFLOAT16, FLOAT16 };
enum op_kind {
    EMBED, NORM, NORM_HEADS, LINEAR, LINEAR_ADD, GATED, ROPE, WRITE_KV, ATTENTION, SELECT,
    LORA_SHRINK, ROUTE, SORT, GATHER, COMBINE
};

/* One adapter's change to a matrix, as two packed matrices. A rank of 0 is no change. */
typedef struct {
    const void *down, *up;
    int64_t rank;
} lora_t;

/* One of a row's experts. */
typedef struct {
    int32_t expert, place;
    float weight;
} route_t;

/* One operation of a model, over float32 rows. */
typedef struct {
    int32_t kind;
    int32_t sampled_only; /* works on the rows that sample, not on all of the step's rows */
    int32_t in_width, out_width;
    int32_t count; /* a window's keys, heads to normalise, a row's routes, or a shrunk row's width */
    int32_t experts, normalized;
    float eps;
    float *in, *out;
    void *weight; /* a packed matrix, one for each expert, a norm's scale, or a layer of the pool */
    const float *bias;
    const float *rotary; /* for each position: head_dim / 2 cosines, then as many sines */
    const lora_t *adapters; /* by slot */
    const int32_t *slots;       /* each row's, or -1 */
    float *shrunk;
    route_t *routes;
    int32_t *starts; /* each expert's first grouped row, and then their number */
} op_t;

/* The model's shape, and one step's batch as batch.py describes it. */
typedef struct {
    int32_t dtype, heads, kv_heads, head_dim, block_size;
    int32_t rows, sequences, sampled;
    const int32_t *tokens, *positions, *slots, *row_starts, *table_starts, *tables, *sampled_rows;
} step_t;

/* One token to sample, from a row of logits whose highest is `peak`, and which has no NaN. */
typedef struct {
    double row, peak, temperature, top_k, top_p, uniform;
} sample_request_t;

#define STRETCH 256 /* weights that are summed as vectors; a row is padded to a multiple */

/* The kernels of one instruction set. An operation is cut into items that any thread may take in
 * any order: no sum spans two items, so the thread count cannot change a result. */
typedef struct {
    int lanes;
    size_t (*scratch_floats)(const step_t *);
    int (*count_items)(const op_t *, const step_t *);
    void (*run_item)(const op_t *, const step_t *, int item, float *scratch);
    int (*sample_row)(const float *logits, int vocabulary, const sample_request_t *, float *scratch);
} isa_t;

extern const isa_t kvrelay_avx2, kvrelay_avx512;
