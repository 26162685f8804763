from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class GetModelInfoRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetModelInfoResponse(_message.Message):
    __slots__ = ("model", "dtype", "vocab_size", "hidden_size", "eos_token_ids", "has_chat_template", "context_length", "max_request_tokens", "max_choices", "max_logprobs", "block_size", "sampling_defaults", "adapters", "logits_processors", "tensor_parallel", "takes_images", "weights_version")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_SIZE_FIELD_NUMBER: _ClassVar[int]
    EOS_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    HAS_CHAT_TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    MAX_REQUEST_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_CHOICES_FIELD_NUMBER: _ClassVar[int]
    MAX_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_DEFAULTS_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    LOGITS_PROCESSORS_FIELD_NUMBER: _ClassVar[int]
    TENSOR_PARALLEL_FIELD_NUMBER: _ClassVar[int]
    TAKES_IMAGES_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_VERSION_FIELD_NUMBER: _ClassVar[int]
    model: str
    dtype: str
    vocab_size: int
    hidden_size: int
    eos_token_ids: _containers.RepeatedScalarFieldContainer[int]
    has_chat_template: bool
    context_length: int
    max_request_tokens: int
    max_choices: int
    max_logprobs: int
    block_size: int
    sampling_defaults: SamplingDefaults
    adapters: _containers.RepeatedScalarFieldContainer[str]
    logits_processors: _containers.RepeatedScalarFieldContainer[str]
    tensor_parallel: int
    takes_images: bool
    weights_version: str
    def __init__(self, model: _Optional[str] = ..., dtype: _Optional[str] = ..., vocab_size: _Optional[int] = ..., hidden_size: _Optional[int] = ..., eos_token_ids: _Optional[_Iterable[int]] = ..., has_chat_template: bool = ..., context_length: _Optional[int] = ..., max_request_tokens: _Optional[int] = ..., max_choices: _Optional[int] = ..., max_logprobs: _Optional[int] = ..., block_size: _Optional[int] = ..., sampling_defaults: _Optional[_Union[SamplingDefaults, _Mapping]] = ..., adapters: _Optional[_Iterable[str]] = ..., logits_processors: _Optional[_Iterable[str]] = ..., tensor_parallel: _Optional[int] = ..., takes_images: bool = ..., weights_version: _Optional[str] = ...) -> None: ...

class SamplingDefaults(_message.Message):
    __slots__ = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    def __init__(self, temperature: _Optional[float] = ..., top_p: _Optional[float] = ..., top_k: _Optional[int] = ..., min_p: _Optional[float] = ..., repetition_penalty: _Optional[float] = ...) -> None: ...

class GetServerInfoRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetServerInfoResponse(_message.Message):
    __slots__ = ("server", "version", "requests_running", "requests_waiting", "requests_loading", "sessions", "paused", "why_not_ready", "since_last_step_ms", "blocks_used", "blocks_capacity", "decode_nodes", "step_costs", "target_ttft_s", "target_itl_s")
    SERVER_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_RUNNING_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_WAITING_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_LOADING_FIELD_NUMBER: _ClassVar[int]
    SESSIONS_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    WHY_NOT_READY_FIELD_NUMBER: _ClassVar[int]
    SINCE_LAST_STEP_MS_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_USED_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_CAPACITY_FIELD_NUMBER: _ClassVar[int]
    DECODE_NODES_FIELD_NUMBER: _ClassVar[int]
    STEP_COSTS_FIELD_NUMBER: _ClassVar[int]
    TARGET_TTFT_S_FIELD_NUMBER: _ClassVar[int]
    TARGET_ITL_S_FIELD_NUMBER: _ClassVar[int]
    server: str
    version: str
    requests_running: int
    requests_waiting: int
    requests_loading: int
    sessions: int
    paused: bool
    why_not_ready: str
    since_last_step_ms: float
    blocks_used: int
    blocks_capacity: int
    decode_nodes: _containers.RepeatedCompositeFieldContainer[DecodeNodeInfo]
    step_costs: StepCosts
    target_ttft_s: float
    target_itl_s: float
    def __init__(self, server: _Optional[str] = ..., version: _Optional[str] = ..., requests_running: _Optional[int] = ..., requests_waiting: _Optional[int] = ..., requests_loading: _Optional[int] = ..., sessions: _Optional[int] = ..., paused: bool = ..., why_not_ready: _Optional[str] = ..., since_last_step_ms: _Optional[float] = ..., blocks_used: _Optional[int] = ..., blocks_capacity: _Optional[int] = ..., decode_nodes: _Optional[_Iterable[_Union[DecodeNodeInfo, _Mapping]]] = ..., step_costs: _Optional[_Union[StepCosts, _Mapping]] = ..., target_ttft_s: _Optional[float] = ..., target_itl_s: _Optional[float] = ...) -> None: ...

class StepCosts(_message.Message):
    __slots__ = ("base_s", "token_s", "stream_s", "prompt_pair_s", "context_token_s", "jitter")
    BASE_S_FIELD_NUMBER: _ClassVar[int]
    TOKEN_S_FIELD_NUMBER: _ClassVar[int]
    STREAM_S_FIELD_NUMBER: _ClassVar[int]
    PROMPT_PAIR_S_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_TOKEN_S_FIELD_NUMBER: _ClassVar[int]
    JITTER_FIELD_NUMBER: _ClassVar[int]
    base_s: float
    token_s: _containers.RepeatedScalarFieldContainer[float]
    stream_s: float
    prompt_pair_s: float
    context_token_s: float
    jitter: float
    def __init__(self, base_s: _Optional[float] = ..., token_s: _Optional[_Iterable[float]] = ..., stream_s: _Optional[float] = ..., prompt_pair_s: _Optional[float] = ..., context_token_s: _Optional[float] = ..., jitter: _Optional[float] = ...) -> None: ...

class DecodeNodeInfo(_message.Message):
    __slots__ = ("address", "why_unusable", "requests", "free_blocks", "total_blocks", "max_request_tokens", "paused", "draining", "lanes", "adapters", "step_costs")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    WHY_UNUSABLE_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    FREE_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    MAX_REQUEST_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    LANES_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    STEP_COSTS_FIELD_NUMBER: _ClassVar[int]
    address: str
    why_unusable: str
    requests: int
    free_blocks: int
    total_blocks: int
    max_request_tokens: int
    paused: bool
    draining: bool
    lanes: str
    adapters: _containers.RepeatedScalarFieldContainer[str]
    step_costs: StepCosts
    def __init__(self, address: _Optional[str] = ..., why_unusable: _Optional[str] = ..., requests: _Optional[int] = ..., free_blocks: _Optional[int] = ..., total_blocks: _Optional[int] = ..., max_request_tokens: _Optional[int] = ..., paused: bool = ..., draining: bool = ..., lanes: _Optional[str] = ..., adapters: _Optional[_Iterable[str]] = ..., step_costs: _Optional[_Union[StepCosts, _Mapping]] = ...) -> None: ...
