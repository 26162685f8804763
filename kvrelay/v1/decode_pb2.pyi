from kvrelay.v1 import errors_pb2 as _errors_pb2
from kvrelay.v1 import inference_pb2 as _inference_pb2
from kvrelay.v1 import info_pb2 as _info_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RelayRequest(_message.Message):
    __slots__ = ("allocate", "load_cache", "generate", "heartbeat", "stop_choice", "release", "claim")
    ALLOCATE_FIELD_NUMBER: _ClassVar[int]
    LOAD_CACHE_FIELD_NUMBER: _ClassVar[int]
    GENERATE_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    STOP_CHOICE_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    CLAIM_FIELD_NUMBER: _ClassVar[int]
    allocate: Allocate
    load_cache: LoadCache
    generate: Generate
    heartbeat: Heartbeat
    stop_choice: StopChoice
    release: Release
    claim: Claim
    def __init__(self, allocate: _Optional[_Union[Allocate, _Mapping]] = ..., load_cache: _Optional[_Union[LoadCache, _Mapping]] = ..., generate: _Optional[_Union[Generate, _Mapping]] = ..., heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ..., stop_choice: _Optional[_Union[StopChoice, _Mapping]] = ..., release: _Optional[_Union[Release, _Mapping]] = ..., claim: _Optional[_Union[Claim, _Mapping]] = ...) -> None: ...

class RelayResponse(_message.Message):
    __slots__ = ("lease", "loaded", "heartbeat", "evicted", "ended", "queued", "turn")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    LOADED_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    EVICTED_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    lease: Lease
    loaded: Loaded
    heartbeat: Heartbeat
    evicted: Evicted
    ended: Ended
    queued: Queued
    turn: Turn
    def __init__(self, lease: _Optional[_Union[Lease, _Mapping]] = ..., loaded: _Optional[_Union[Loaded, _Mapping]] = ..., heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ..., evicted: _Optional[_Union[Evicted, _Mapping]] = ..., ended: _Optional[_Union[Ended, _Mapping]] = ..., queued: _Optional[_Union[Queued, _Mapping]] = ..., turn: _Optional[_Union[Turn, _Mapping]] = ...) -> None: ...

class Allocate(_message.Message):
    __slots__ = ("request_id", "fingerprint", "prompt", "choices", "sampling", "cache_salt", "transport", "epochs", "timeout_ms", "age_ms", "probe", "linger", "priority", "cache_retention", "traceparent", "adapter", "images", "ranks", "wait_ms", "prefill_on_node", "target_itl_s")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    EPOCHS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    AGE_MS_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    LINGER_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    CACHE_RETENTION_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    WAIT_MS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_ON_NODE_FIELD_NUMBER: _ClassVar[int]
    TARGET_ITL_S_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    fingerprint: Fingerprint
    prompt: _containers.RepeatedScalarFieldContainer[int]
    choices: _containers.RepeatedCompositeFieldContainer[ChoiceTokens]
    sampling: ResolvedSampling
    cache_salt: str
    transport: str
    epochs: _containers.RepeatedScalarFieldContainer[int]
    timeout_ms: int
    age_ms: int
    probe: bool
    linger: bool
    priority: int
    cache_retention: _containers.RepeatedCompositeFieldContainer[_inference_pb2.CacheRetention]
    traceparent: str
    adapter: str
    images: _containers.RepeatedCompositeFieldContainer[ImageMark]
    ranks: int
    wait_ms: int
    prefill_on_node: bool
    target_itl_s: float
    def __init__(self, request_id: _Optional[str] = ..., fingerprint: _Optional[_Union[Fingerprint, _Mapping]] = ..., prompt: _Optional[_Iterable[int]] = ..., choices: _Optional[_Iterable[_Union[ChoiceTokens, _Mapping]]] = ..., sampling: _Optional[_Union[ResolvedSampling, _Mapping]] = ..., cache_salt: _Optional[str] = ..., transport: _Optional[str] = ..., epochs: _Optional[_Iterable[int]] = ..., timeout_ms: _Optional[int] = ..., age_ms: _Optional[int] = ..., probe: bool = ..., linger: bool = ..., priority: _Optional[int] = ..., cache_retention: _Optional[_Iterable[_Union[_inference_pb2.CacheRetention, _Mapping]]] = ..., traceparent: _Optional[str] = ..., adapter: _Optional[str] = ..., images: _Optional[_Iterable[_Union[ImageMark, _Mapping]]] = ..., ranks: _Optional[int] = ..., wait_ms: _Optional[int] = ..., prefill_on_node: bool = ..., target_itl_s: _Optional[float] = ...) -> None: ...

class Queued(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Turn(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Claim(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ImageMark(_message.Message):
    __slots__ = ("start", "digest")
    START_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    start: int
    digest: bytes
    def __init__(self, start: _Optional[int] = ..., digest: _Optional[bytes] = ...) -> None: ...

class Fingerprint(_message.Message):
    __slots__ = ("parts",)
    class PartsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PARTS_FIELD_NUMBER: _ClassVar[int]
    parts: _containers.ScalarMap[str, str]
    def __init__(self, parts: _Optional[_Mapping[str, str]] = ...) -> None: ...

class ResolvedSampling(_message.Message):
    __slots__ = ("max_tokens", "temperature", "top_p", "top_k", "seed", "stop_token_ids", "min_p", "min_tokens", "repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias", "processors", "grammar", "scoring", "beam_width", "allowed_token_ids", "bad_words")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    PROCESSORS_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    SCORING_FIELD_NUMBER: _ClassVar[int]
    BEAM_WIDTH_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    BAD_WORDS_FIELD_NUMBER: _ClassVar[int]
    max_tokens: int
    temperature: float
    top_p: float
    top_k: int
    seed: int
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    min_p: float
    min_tokens: int
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    processors: _containers.RepeatedCompositeFieldContainer[_inference_pb2.ProcessorCall]
    grammar: str
    scoring: _inference_pb2.PromptScoring
    beam_width: int
    allowed_token_ids: _containers.RepeatedScalarFieldContainer[int]
    bad_words: _containers.RepeatedCompositeFieldContainer[_inference_pb2.TokenIds]
    def __init__(self, max_tokens: _Optional[int] = ..., temperature: _Optional[float] = ..., top_p: _Optional[float] = ..., top_k: _Optional[int] = ..., seed: _Optional[int] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., min_p: _Optional[float] = ..., min_tokens: _Optional[int] = ..., repetition_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., processors: _Optional[_Iterable[_Union[_inference_pb2.ProcessorCall, _Mapping]]] = ..., grammar: _Optional[str] = ..., scoring: _Optional[_Union[_inference_pb2.PromptScoring, _Mapping]] = ..., beam_width: _Optional[int] = ..., allowed_token_ids: _Optional[_Iterable[int]] = ..., bad_words: _Optional[_Iterable[_Union[_inference_pb2.TokenIds, _Mapping]]] = ...) -> None: ...

class ChoiceTokens(_message.Message):
    __slots__ = ("index", "token_ids", "beam_total")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    BEAM_TOTAL_FIELD_NUMBER: _ClassVar[int]
    index: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    beam_total: float
    def __init__(self, index: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ..., beam_total: _Optional[float] = ...) -> None: ...

class Lease(_message.Message):
    __slots__ = ("tables", "regions", "pool_blocks", "load", "draft_pool")
    TABLES_FIELD_NUMBER: _ClassVar[int]
    REGIONS_FIELD_NUMBER: _ClassVar[int]
    POOL_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    DRAFT_POOL_FIELD_NUMBER: _ClassVar[int]
    tables: _containers.RepeatedCompositeFieldContainer[BlockTable]
    regions: _containers.RepeatedCompositeFieldContainer[Region]
    pool_blocks: int
    load: EngineLoad
    draft_pool: DraftPool
    def __init__(self, tables: _Optional[_Iterable[_Union[BlockTable, _Mapping]]] = ..., regions: _Optional[_Iterable[_Union[Region, _Mapping]]] = ..., pool_blocks: _Optional[int] = ..., load: _Optional[_Union[EngineLoad, _Mapping]] = ..., draft_pool: _Optional[_Union[DraftPool, _Mapping]] = ...) -> None: ...

class DraftPool(_message.Message):
    __slots__ = ("digest", "offset")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    digest: str
    offset: int
    def __init__(self, digest: _Optional[str] = ..., offset: _Optional[int] = ...) -> None: ...

class BlockTable(_message.Message):
    __slots__ = ("index", "cached_blocks", "blocks", "group")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    CACHED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    index: int
    cached_blocks: int
    blocks: _containers.RepeatedScalarFieldContainer[int]
    group: int
    def __init__(self, index: _Optional[int] = ..., cached_blocks: _Optional[int] = ..., blocks: _Optional[_Iterable[int]] = ..., group: _Optional[int] = ...) -> None: ...

class Region(_message.Message):
    __slots__ = ("address", "key")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    address: int
    key: bytes
    def __init__(self, address: _Optional[int] = ..., key: _Optional[bytes] = ...) -> None: ...

class LoadCache(_message.Message):
    __slots__ = ("checksum", "has_draft_kv")
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    HAS_DRAFT_KV_FIELD_NUMBER: _ClassVar[int]
    checksum: int
    has_draft_kv: bool
    def __init__(self, checksum: _Optional[int] = ..., has_draft_kv: bool = ...) -> None: ...

class Loaded(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Generate(_message.Message):
    __slots__ = ("choices", "feed_id", "tags")
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    FEED_ID_FIELD_NUMBER: _ClassVar[int]
    TAGS_FIELD_NUMBER: _ClassVar[int]
    choices: _containers.RepeatedCompositeFieldContainer[ChoiceTokens]
    feed_id: int
    tags: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, choices: _Optional[_Iterable[_Union[ChoiceTokens, _Mapping]]] = ..., feed_id: _Optional[int] = ..., tags: _Optional[_Iterable[int]] = ...) -> None: ...

class FollowRequest(_message.Message):
    __slots__ = ("feed_id", "wants_load")
    FEED_ID_FIELD_NUMBER: _ClassVar[int]
    WANTS_LOAD_FIELD_NUMBER: _ClassVar[int]
    feed_id: int
    wants_load: bool
    def __init__(self, feed_id: _Optional[int] = ..., wants_load: bool = ...) -> None: ...

class FollowResponse(_message.Message):
    __slots__ = ("tags", "token_ids", "scored", "beam_steps", "load")
    TAGS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    SCORED_FIELD_NUMBER: _ClassVar[int]
    BEAM_STEPS_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    tags: _containers.RepeatedScalarFieldContainer[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    scored: _containers.RepeatedCompositeFieldContainer[ScoredToken]
    beam_steps: _containers.RepeatedCompositeFieldContainer[BeamStep]
    load: EngineLoad
    def __init__(self, tags: _Optional[_Iterable[int]] = ..., token_ids: _Optional[_Iterable[int]] = ..., scored: _Optional[_Iterable[_Union[ScoredToken, _Mapping]]] = ..., beam_steps: _Optional[_Iterable[_Union[BeamStep, _Mapping]]] = ..., load: _Optional[_Union[EngineLoad, _Mapping]] = ...) -> None: ...

class ScoredToken(_message.Message):
    __slots__ = ("tag", "logprobs")
    TAG_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    tag: int
    logprobs: _inference_pb2.TokenLogprobs
    def __init__(self, tag: _Optional[int] = ..., logprobs: _Optional[_Union[_inference_pb2.TokenLogprobs, _Mapping]] = ...) -> None: ...

class BeamStep(_message.Message):
    __slots__ = ("tag", "picks")
    TAG_FIELD_NUMBER: _ClassVar[int]
    PICKS_FIELD_NUMBER: _ClassVar[int]
    tag: int
    picks: _containers.RepeatedCompositeFieldContainer[BeamPick]
    def __init__(self, tag: _Optional[int] = ..., picks: _Optional[_Iterable[_Union[BeamPick, _Mapping]]] = ...) -> None: ...

class BeamPick(_message.Message):
    __slots__ = ("parent", "token_id", "total", "ends", "logprobs")
    PARENT_FIELD_NUMBER: _ClassVar[int]
    TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    ENDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    parent: int
    token_id: int
    total: float
    ends: bool
    logprobs: _inference_pb2.TokenLogprobs
    def __init__(self, parent: _Optional[int] = ..., token_id: _Optional[int] = ..., total: _Optional[float] = ..., ends: bool = ..., logprobs: _Optional[_Union[_inference_pb2.TokenLogprobs, _Mapping]] = ...) -> None: ...

class Heartbeat(_message.Message):
    __slots__ = ("progress", "stalled")
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    STALLED_FIELD_NUMBER: _ClassVar[int]
    progress: int
    stalled: bool
    def __init__(self, progress: _Optional[int] = ..., stalled: bool = ...) -> None: ...

class StopChoice(_message.Message):
    __slots__ = ("index",)
    INDEX_FIELD_NUMBER: _ClassVar[int]
    index: int
    def __init__(self, index: _Optional[int] = ...) -> None: ...

class Release(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Evicted(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Ended(_message.Message):
    __slots__ = ("reason", "message")
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    reason: _errors_pb2.ErrorReason
    message: str
    def __init__(self, reason: _Optional[_Union[_errors_pb2.ErrorReason, str]] = ..., message: _Optional[str] = ...) -> None: ...

class GetStatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetStatusResponse(_message.Message):
    __slots__ = ("boot_id", "fingerprint", "requests", "free_blocks", "total_blocks", "max_request_tokens", "transports", "draining", "stalled", "max_choices", "logits_processors", "paused", "adapters", "rank_transports", "load", "skips_expired_blocks", "returns_cache", "restricts_tokens", "asleep", "weights_changed_at_unix_ms")
    BOOT_ID_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    FREE_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    MAX_REQUEST_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TRANSPORTS_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    STALLED_FIELD_NUMBER: _ClassVar[int]
    MAX_CHOICES_FIELD_NUMBER: _ClassVar[int]
    LOGITS_PROCESSORS_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    RANK_TRANSPORTS_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    SKIPS_EXPIRED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    RETURNS_CACHE_FIELD_NUMBER: _ClassVar[int]
    RESTRICTS_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ASLEEP_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_CHANGED_AT_UNIX_MS_FIELD_NUMBER: _ClassVar[int]
    boot_id: str
    fingerprint: Fingerprint
    requests: int
    free_blocks: int
    total_blocks: int
    max_request_tokens: int
    transports: _containers.RepeatedCompositeFieldContainer[TransportOffer]
    draining: bool
    stalled: bool
    max_choices: int
    logits_processors: _containers.RepeatedScalarFieldContainer[str]
    paused: bool
    adapters: _containers.RepeatedScalarFieldContainer[str]
    rank_transports: _containers.RepeatedCompositeFieldContainer[TransportOffer]
    load: EngineLoad
    skips_expired_blocks: bool
    returns_cache: bool
    restricts_tokens: bool
    asleep: bool
    weights_changed_at_unix_ms: int
    def __init__(self, boot_id: _Optional[str] = ..., fingerprint: _Optional[_Union[Fingerprint, _Mapping]] = ..., requests: _Optional[int] = ..., free_blocks: _Optional[int] = ..., total_blocks: _Optional[int] = ..., max_request_tokens: _Optional[int] = ..., transports: _Optional[_Iterable[_Union[TransportOffer, _Mapping]]] = ..., draining: bool = ..., stalled: bool = ..., max_choices: _Optional[int] = ..., logits_processors: _Optional[_Iterable[str]] = ..., paused: bool = ..., adapters: _Optional[_Iterable[str]] = ..., rank_transports: _Optional[_Iterable[_Union[TransportOffer, _Mapping]]] = ..., load: _Optional[_Union[EngineLoad, _Mapping]] = ..., skips_expired_blocks: bool = ..., returns_cache: bool = ..., restricts_tokens: bool = ..., asleep: bool = ..., weights_changed_at_unix_ms: _Optional[int] = ...) -> None: ...

class EngineLoad(_message.Message):
    __slots__ = ("costs", "prompt_tokens", "prompt_pairs", "streams", "context_tokens", "free_tokens", "free_sequences", "token_budget")
    COSTS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_PAIRS_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FREE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FREE_SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    TOKEN_BUDGET_FIELD_NUMBER: _ClassVar[int]
    costs: _info_pb2.StepCosts
    prompt_tokens: int
    prompt_pairs: int
    streams: int
    context_tokens: int
    free_tokens: int
    free_sequences: int
    token_budget: int
    def __init__(self, costs: _Optional[_Union[_info_pb2.StepCosts, _Mapping]] = ..., prompt_tokens: _Optional[int] = ..., prompt_pairs: _Optional[int] = ..., streams: _Optional[int] = ..., context_tokens: _Optional[int] = ..., free_tokens: _Optional[int] = ..., free_sequences: _Optional[int] = ..., token_budget: _Optional[int] = ...) -> None: ...

class TransportOffer(_message.Message):
    __slots__ = ("name", "port", "host", "emulated")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    EMULATED_FIELD_NUMBER: _ClassVar[int]
    name: str
    port: int
    host: str
    emulated: bool
    def __init__(self, name: _Optional[str] = ..., port: _Optional[int] = ..., host: _Optional[str] = ..., emulated: bool = ...) -> None: ...

class PutAdapterRequest(_message.Message):
    __slots__ = ("name", "config", "weights")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    name: str
    config: bytes
    weights: bytes
    def __init__(self, name: _Optional[str] = ..., config: _Optional[bytes] = ..., weights: _Optional[bytes] = ...) -> None: ...

class PutAdapterResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DropAdapterRequest(_message.Message):
    __slots__ = ("name", "digest")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    name: str
    digest: str
    def __init__(self, name: _Optional[str] = ..., digest: _Optional[str] = ...) -> None: ...

class DropAdapterResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class LookUpCacheRequest(_message.Message):
    __slots__ = ("hashes",)
    HASHES_FIELD_NUMBER: _ClassVar[int]
    hashes: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, hashes: _Optional[_Iterable[bytes]] = ...) -> None: ...

class LookUpCacheResponse(_message.Message):
    __slots__ = ("blocks", "blocks_with_tiers")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_WITH_TIERS_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    blocks_with_tiers: int
    def __init__(self, blocks: _Optional[int] = ..., blocks_with_tiers: _Optional[int] = ...) -> None: ...

class ReturnCacheRequest(_message.Message):
    __slots__ = ("fingerprint", "transport", "ranks", "links", "pool_blocks", "keys", "blocks", "wants_checksum")
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    LINKS_FIELD_NUMBER: _ClassVar[int]
    POOL_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    WANTS_CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    fingerprint: Fingerprint
    transport: str
    ranks: int
    links: _containers.RepeatedCompositeFieldContainer[ReturnLink]
    pool_blocks: int
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    blocks: _containers.RepeatedScalarFieldContainer[int]
    wants_checksum: bool
    def __init__(self, fingerprint: _Optional[_Union[Fingerprint, _Mapping]] = ..., transport: _Optional[str] = ..., ranks: _Optional[int] = ..., links: _Optional[_Iterable[_Union[ReturnLink, _Mapping]]] = ..., pool_blocks: _Optional[int] = ..., keys: _Optional[_Iterable[bytes]] = ..., blocks: _Optional[_Iterable[int]] = ..., wants_checksum: bool = ...) -> None: ...

class ReturnLink(_message.Message):
    __slots__ = ("epoch", "region")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    REGION_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    region: Region
    def __init__(self, epoch: _Optional[int] = ..., region: _Optional[_Union[Region, _Mapping]] = ...) -> None: ...

class ReturnCacheResponse(_message.Message):
    __slots__ = ("filled", "checksum")
    FILLED_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    filled: _containers.RepeatedScalarFieldContainer[bool]
    checksum: int
    def __init__(self, filled: _Optional[_Iterable[bool]] = ..., checksum: _Optional[int] = ...) -> None: ...

class ChangeWeightsRequest(_message.Message):
    __slots__ = ("stage", "drain", "commit")
    STAGE_FIELD_NUMBER: _ClassVar[int]
    DRAIN_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    stage: StageWeights
    drain: DrainForWeights
    commit: CommitWeights
    def __init__(self, stage: _Optional[_Union[StageWeights, _Mapping]] = ..., drain: _Optional[_Union[DrainForWeights, _Mapping]] = ..., commit: _Optional[_Union[CommitWeights, _Mapping]] = ...) -> None: ...

class StageWeights(_message.Message):
    __slots__ = ("fingerprint", "sleep", "path", "digest", "called_at_unix_ms")
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    SLEEP_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    CALLED_AT_UNIX_MS_FIELD_NUMBER: _ClassVar[int]
    fingerprint: Fingerprint
    sleep: bool
    path: str
    digest: str
    called_at_unix_ms: int
    def __init__(self, fingerprint: _Optional[_Union[Fingerprint, _Mapping]] = ..., sleep: bool = ..., path: _Optional[str] = ..., digest: _Optional[str] = ..., called_at_unix_ms: _Optional[int] = ...) -> None: ...

class DrainForWeights(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CommitWeights(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ChangeWeightsResponse(_message.Message):
    __slots__ = ("digest",)
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    digest: str
    def __init__(self, digest: _Optional[str] = ...) -> None: ...
