/* The loops that run once for each piece of KV: puts, packed messages, and polling their requests.
 *
 * The UCX library is chosen at run time, so this file includes none of its headers and is given
 * its functions. native.py mirrors the structures, and packing.py describes the messages. */

#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <time.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum { IN_PROGRESS = 1 };
enum { FIELD_DATATYPE = 1 << 3, FIELD_FLAGS = 1 << 4 };
enum { DATATYPE_IOV = 2, SEND_EAGER = 1 << 1 };
enum { DATA_MESSAGE = 1, ACK_MESSAGE = 2 };

/* The start of ucp_request_param_t. */
typedef struct {
    uint32_t mask, flags;
    void *request, *callback;
    uint64_t datatype, unused[16];
} RequestParams;

/* `put` and `send` return 0 if done, a negative status if failed, or else a request. */
typedef struct {
    intptr_t (*put)(void *endpoint, const void *source, size_t size, uint64_t target, void *key,
                    const void *params);
    intptr_t (*send)(void *endpoint, unsigned id, const void *header, size_t header_size,
                     const void *data, size_t count, const RequestParams *params);
    int8_t (*check_status)(intptr_t request);
    void (*free_request)(intptr_t request);
    unsigned (*progress)(void *worker);
} Ucp;

typedef struct {
    uint64_t source, target, size;
} Range;

/* An offset in the target pool, or as ucp_dt_iov_t an address in the source pool. */
typedef struct {
    uint64_t start, size;
} Span;

typedef struct {
    uint64_t end; /* the link's total of data bytes, up to and including this message */
    uint64_t wants_ack;
    Span targets[];
} Header;

typedef struct {
    const Ucp *ucp;
    void *endpoint;
    uint64_t pool, message_bytes, message_spans, sent, acked;
} Packer;

typedef struct {
    const Ucp *ucp;
    void *endpoint;
    uint64_t pool, pool_bytes, written, end, acked, owes_ack, refused;
} Unpacker;

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

/* Progresses a worker until it is idle or `max_ns` have passed. Returns whether it did anything. */
int kv_progress(const Ucp *ucp, void *worker, int64_t max_ns) {
    if (!ucp->progress(worker)) return 0;
    int64_t deadline = now_ns() + max_ns;
    while (ucp->progress(worker) && now_ns() < deadline) continue;
    return 1;
}

/* Frees the leading requests that have finished. Returns their number, or a failed one's status. */
int64_t kv_reap(const Ucp *ucp, const intptr_t *requests, int64_t count) {
    for (int64_t n = 0; n < count; n++) {
        intptr_t status = requests[n];
        if (status > 0) {
            if ((status = ucp->check_status(requests[n])) == IN_PROGRESS) return n;
            ucp->free_request(requests[n]);
        }
        if (status < 0) return status;
    }
    return count;
}

/* Starts a put for each range. Returns the number of requests stored, or a negative status. */
int64_t kv_put(const Ucp *ucp, void *endpoint, void *key, const void *params, uint64_t source_pool,
               uint64_t target_pool, const Range *ranges, int64_t count, intptr_t *requests) {
    int64_t started = 0;
    for (const Range *range = ranges; range < ranges + count; range++) {
        intptr_t request = ucp->put(endpoint, (void *)(source_pool + range->source), range->size,
                                    target_pool + range->target, key, params);
        if (request < 0) return request;
        if (request) requests[started++] = request;
    }
    return started;
}

/* Adds a span to a list, merging it with the last one if they touch. Returns the new length. */
static size_t append(Span *spans, size_t count, uint64_t start, uint64_t size) {
    if (count && spans[count - 1].start + spans[count - 1].size == start) {
        spans[count - 1].size += size;
        return count;
    }
    spans[count] = (Span){start, size};
    return count + 1;
}

/* Sends ranges, none of them empty, as messages of which the last asks for an ack. Returns like
 * kv_put. UCX reads `headers` and `sources` until the requests have finished. */
int64_t kv_pack(Packer *packer, const Range *ranges, int64_t count, Span *headers, Span *sources,
                intptr_t *requests) {
    const Range *range = ranges, *end = ranges + count;
    int64_t started = 0;
    uint64_t done = 0; /* bytes of `range` that earlier messages took */
    while (range < end) {
        Header *header = (Header *)headers;
        size_t source_count = 0, target_count = 0;
        uint64_t room = packer->message_bytes;
        while (range < end && room && target_count < packer->message_spans) {
            uint64_t size = range->size - done < room ? range->size - done : room;
            source_count = append(sources, source_count, packer->pool + range->source + done, size);
            target_count = append(header->targets, target_count, range->target + done, size);
            room -= size;
            if ((done += size) == range->size) range++, done = 0;
        }
        header->end = packer->sent += packer->message_bytes - room;
        header->wants_ack = range == end;

        /* UCX takes one span as a plain buffer, and several as an I/O vector. */
        int gathers = source_count > 1;
        RequestParams params = {.mask = FIELD_FLAGS | (gathers ? FIELD_DATATYPE : 0),
                                .flags = SEND_EAGER,
                                .datatype = DATATYPE_IOV};
        intptr_t request = packer->ucp->send(packer->endpoint, DATA_MESSAGE, header,
                                             sizeof(Header) + target_count * sizeof(Span),
                                             gathers ? sources : (void *)sources->start,
                                             gathers ? source_count : sources->size, &params);
        if (request < 0) return request;
        if (request) requests[started++] = request;
        headers = header->targets + target_count;
        sources += source_count;
    }
    return started;
}

/* A message's header may be unaligned, so the handlers copy each part before reading it. */
static Span span_at(const char *header, size_t offset) {
    Span span;
    memcpy(&span, header + offset, sizeof span);
    return span;
}

static int is_valid(const Unpacker *unpacker, const char *header, size_t header_size, size_t size) {
    if (header_size < sizeof(Header) || (header_size - sizeof(Header)) % sizeof(Span)) return 0;
    for (size_t at = sizeof(Header); at < header_size; at += sizeof(Span)) {
        Span span = span_at(header, at);
        if (span.size > size || span.start > unpacker->pool_bytes ||
            span.size > unpacker->pool_bytes - span.start)
            return 0;
        size -= span.size;
    }
    return !size;
}

/* Writes past the CPU's cache where it can. That saves reading each line before it is overwritten,
 * and leaves the cache to the running step. */
static void copy_to_pool(char *target, const char *source, size_t size) {
#ifdef __SSE2__
    if (((uintptr_t)target | size) % sizeof(__m128i) == 0) {
        for (size_t at = 0; at < size; at += sizeof(__m128i))
            _mm_stream_si128((__m128i *)(target + at), _mm_loadu_si128((__m128i *)(source + at)));
        return;
    }
#endif
    memcpy(target, source, size);
}

/* The receiver's handler of DATA_MESSAGE, a ucp_am_recv_callback_t. */
int8_t kv_on_data(Unpacker *unpacker, const char *header, size_t header_size, const char *data,
                  size_t size, const uint64_t *attributes) {
    const uint64_t rendezvous = 1 << 17; /* Such a message's `data` is only a descriptor. */
    if (unpacker->refused || *attributes & rendezvous ||
        !is_valid(unpacker, header, header_size, size)) {
        unpacker->refused = 1;
        return 0;
    }
    for (size_t at = sizeof(Header); at < header_size; at += sizeof(Span)) {
        Span span = span_at(header, at);
        copy_to_pool((char *)unpacker->pool + span.start, data, span.size);
        data += span.size;
    }
#ifdef __SSE2__
    _mm_sfence(); /* Other cores see those writes before the ack. */
#endif
    Header fixed;
    memcpy(&fixed, header, sizeof fixed);
    unpacker->written += size;
    unpacker->owes_ack |= fixed.wants_ack;
    if (fixed.end > unpacker->end) unpacker->end = fixed.end;

    /* Messages can overtake each other on several lanes, so ack only when none is missing. */
    if (unpacker->owes_ack && unpacker->written == unpacker->end) {
        /* If UCX queues the ack, it sends a later value of `acked`, which is just as true. */
        unpacker->acked = unpacker->written;
        unpacker->owes_ack = 0;
        RequestParams params = {.mask = FIELD_FLAGS, .flags = SEND_EAGER};
        intptr_t request = unpacker->ucp->send(unpacker->endpoint, ACK_MESSAGE, &unpacker->acked,
                                               sizeof unpacker->acked, NULL, 0, &params);
        if (request > 0) unpacker->ucp->free_request(request);
    }
    return 0;
}

/* The sender's handler of ACK_MESSAGE. */
int8_t kv_on_ack(Packer *packer, const char *header, size_t header_size, const char *data,
                 size_t size, const uint64_t *attributes) {
    uint64_t acked = 0;
    if (header_size == sizeof acked) memcpy(&acked, header, sizeof acked);
    if (acked > packer->acked) packer->acked = acked;
    return 0;
}
