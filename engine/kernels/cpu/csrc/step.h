/* The plain data that Python hands over. The structures in native.py mirror these, field for field. */
#pragma once
#include <stddef.h>
#include <stdint.h>

enum dtype { FLOAT32, BFLOAT16, FLOAT16, INT8, FLOAT8 };
/* Every 16 weights of WEIGHT_INT8 have a norm within 224. Those of WEIGHT_ANY_INT8 need not. */
enum format { WEIGHT_INT8, WEIGHT_INT4, WEIGHT_FP8, WEIGHT_FP4, WEIGHT_ANY_INT8 };
enum op_kind {
    EMBED, NORM, NORM_HEADS, LINEAR, LINEAR_ADD, GATED, ROPE, WRITE_KV, ATTENTION, SELECT,
    LORA_SHRINK, ROUTE, SORT, GATHER, COMBINE, PREPARE, MULTIPLY, ADD_NORM, SPLIT_HEADS, JOIN_HEADS,
    CAUSAL_CONV, DELTA_RULE, SIGMOID_GATE, SILU_GATE
};

/* A `Weight`, packed as quantized.h describes. `zeros`, `row_scales` and `order` may be NULL. */
typedef struct {
    const char *codes;
    const void *scales;
    const int8_t *zeros;
    const float *row_scales;
    const int32_t *order;
    int32_t format, scale_dtype, columns, group_size;
} quantized_t;

/* One LoRA adapter's delta to a matrix, as two packed matrices. A rank of 0 means no delta. */
typedef struct {
    const void *down, *up;
    int64_t rank;
} lora_t;

/* One of a row's top-k experts, or -1 for another rank's. `place` is the row's index among the rows
 * grouped by expert. */
typedef struct {
    int32_t expert, place;
    float weight;
} route_t;

/* One operation of a model, over float32 rows. */
typedef struct {
    int32_t kind;
    int32_t sampled_only; /* whether it works on the sampled rows, not on all of the step's rows */
    int32_t in_width, out_width;
    int32_t count; /* by kind: the sliding window, the heads to normalise, top-k, or `shrunk`'s width */
    int32_t experts, normalized;
    int32_t prepared_bytes; /* the room for a row in `prepared`; not 0 if the matrix is a quantized_t */
    int32_t group;          /* the KV cache group */
    int32_t first, size;    /* the first column or expert; the size of a head, its rotated part, or a row of gates */
    int32_t groups, top_groups; /* of a router */
    float eps, factor;
    float slope, cubic, limit, shift; /* an `Activation`, or 0 for SiLU */
    float *in, *out;
    void *weight; /* a packed matrix, the experts' addresses, a norm's scale, or a KV cache layer */
    const void *bias; /* a matrix's, the addresses of the experts', a router's, attention's sinks, or a
                       * recurrent operation's weights */
    const float *rotary; /* for each position: size / 2 cosines, then as many sines */
    const lora_t *adapters; /* by slot */
    const int32_t *slots;   /* each row's LoRA slot, or -1 */
    float *shrunk;          /* each row times its adapter's `down` */
    route_t *routes;
    int32_t *starts; /* each expert's first grouped row, and then the number of grouped rows */
    char *prepared;  /* the input rows, as activations.h describes them */
    const float *gates;
} op_t;

/* A `StateShape`, and how it is divided into pages. */
typedef struct {
    int32_t key_heads, value_heads, key_dim, value_dim, conv_width, page_floats, pages;
} state_shape_t;

/* The state before `row`, whose blocks begin at `table` in the step's `tables`. */
typedef struct {
    int32_t row, table;
} state_ref_t;

/* The model's shape, and one step's batch as batch.py describes it. */
typedef struct {
    int32_t dtype, kv_dtype, heads, kv_heads, head_dim;
    int32_t latent; /* MLA: only keys are cached, and so many of a key's last items are its value */
    int32_t block_size;
    int32_t rows, sequences, sampled;
    state_shape_t state;
    const int32_t *tokens, *positions, *slots, *row_starts, *table_starts, *tables, *sampled_rows, *state_starts;
    const state_ref_t *states;
} step_t;

/* One token to sample. Its row of logits has no NaN, and its highest logit is `peak`. */
typedef struct {
    double row, peak, temperature, top_k, top_p, uniform;
} sample_request_t;

#define SEGMENT 256 /* the sampler sums this many weights in float32; rows are padded to a multiple */

/* The kernels of one instruction set. An operation is cut into work items, which any thread may
 * take in any order: no sum spans two items, so the thread count cannot change a result. */
typedef struct {
    int lanes;
    size_t (*scratch_floats)(const step_t *);
    int (*count_items)(const op_t *, const step_t *);
    void (*run_item)(const op_t *, const step_t *, int item, float *scratch);
    int (*sample_row)(const float *logits, int vocabulary, const sample_request_t *, float *scratch);
} isa_t;

extern const isa_t kvrelay_avx2, kvrelay_avx512, kvrelay_vnni;
