"""Every server setting, with its default and its help. The flags are generated from them."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from common.stores import check_store_url, parse_size

T = TypeVar("T")

MAX_RANKS = 32
DEFAULT_SPECULATIVE_TOKENS = 12


def setting(
    default: T, help: str, *, check: Callable[[str], object] | None = None, **limits: Any
) -> T:
    """A field that is also a flag. `limits` are the bounds of a number: min, max and min_open.

    `check` raises `ValueError` for a bad string.
    """
    return field(default=default, metadata={"help": help, "limits": limits, "check": check})


def port_setting(default: int, help: str) -> int:
    return setting(default, f"{help} 0 picks a free port.", min=0, max=65535)


def check_origin(text: str) -> None:
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s,*]+", text):
        raise ValueError(f"{text!r} is neither * nor an origin, which is SCHEME://HOST[:PORT]")


@dataclass(frozen=True)
class EngineSettings:
    model: str = setting(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "Hugging Face Hub name, or local folder."
    )
    revision: str | None = setting(None, "Branch, tag or commit of a hub model.")
    served_model_name: str | None = setting(
        None, "The model's name in the OpenAI routes, logs and metrics. Default: --model."
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = setting(
        "auto", "Data type of the weights and the KV cache. auto is the checkpoint's."
    )
    quantization: Literal["int8", "int4", "fp8"] | None = setting(
        None, "Quantise a 16-bit checkpoint while loading. A quantised checkpoint needs no flag."
    )
    kv_cache_dtype: Literal["auto", "int8", "fp8"] = setting(
        "auto", "Data type of the KV cache. auto is --dtype; the others take about half the memory."
    )
    device: str = setting("auto", "auto, cpu, cuda or cuda:N.")
    kernels: Literal["auto", "reference", "avx2", "avx512", "vnni"] = setting(
        "auto", "auto picks the fastest kernels for the device; reference is plain torch."
    )
    enforce_eager: bool = setting(
        False, "Do not use CUDA graphs, which replay short steps on a GPU."
    )
    threads: int | None = setting(
        None,
        "Compute threads per TP rank. Default: an equal share of the usable cores.",
        min=1,
        max=1024,
    )
    tensor_parallel: int = setting(
        1, "Tensor parallel size. Each TP rank is a process with its own GPU.", min=1, max=MAX_RANKS
    )
    expert_parallel: bool = setting(
        False, "Give each TP rank whole experts of an MoE model, instead of a slice of each."
    )
    lora: tuple[str, ...] = setting((), "A LoRA or other PEFT adapter, NAME=PATH. Repeatable.")
    max_loras: int = setting(64, "Maximum adapters loaded at once.", min=0)
    logits_processor: tuple[str, ...] = setting(
        (),
        "A logits processor that requests may name: NAME=FILE.py:function or "
        "NAME=module:function. Repeatable.",
    )
    speculative: Literal["off", "ngram", "draft"] | None = setting(
        None,
        "Speculative decoding, which changes only speed. ngram looks drafts up in a request's own "
        "text. draft uses --draft-model, or else the checkpoint's multi-token prediction layer. "
        "Default: off, or draft with --draft-model.",
    )
    draft_model: str | None = setting(
        None, "A smaller model with the same vocabulary: a hub name, or a local folder."
    )
    draft_quantization: Literal["int8", "int4", "fp8"] | None = setting(
        None, "Quantise a 16-bit --draft-model while loading."
    )
    num_speculative_tokens: int | None = setting(
        None,
        f"The most draft tokens of a sequence in one step. Default: {DEFAULT_SPECULATIVE_TOKENS}.",
        min=1,
        max=64,
    )
    fixed_speculation: bool = setting(
        False, "Always propose --num-speculative-tokens, even where that is predicted to be slower."
    )
    kv_blocks: int | None = setting(
        None, "Blocks in the KV cache. Default: sized from free memory.", min=1
    )
    block_size: int = setting(16, "Tokens in a KV block.", min=1, max=1024)
    max_model_len: int | None = setting(
        None, "Maximum tokens in a request, prompt plus output. Default: the model's.", min=2
    )
    max_num_seqs: int = setting(
        256, "Maximum sequences that hold KV blocks at once. More requests wait.", min=1
    )
    max_num_batched_tokens: int | None = setting(
        None,
        "Token budget of one step; a longer prompt runs as a chunked prefill. "
        "Default: 512 on a CPU, 8192 on a GPU.",
        min=1,
    )
    max_stall_tokens: int | None = setting(
        None,
        "Maximum prefill tokens in a step that also decodes. Lower favours ITL, higher TTFT. "
        "Default: whatever keeps --target-itl; without one, 48 on a CPU and 2048 on a GPU.",
        min=1,
    )
    gpu_memory_utilization: float = setting(
        0.9, "Fraction of the GPU's memory for this server.", min=0, min_open=True, max=1
    )
    cpu_memory_utilization: float = setting(
        0.3, "Fraction of free memory for the KV cache on a CPU.", min=0, min_open=True, max=1
    )

    @property
    def proposer(self) -> Literal["ngram", "draft"] | None:
        if self.speculative is None:
            return "draft" if self.draft_model else None
        return None if self.speculative == "off" else self.speculative


PREFILL_ONLY = (
    "api_key_file",
    "tls_ca",
    "tls_server_name",
    "max_connection_age",
    "allowed_origins",
)


@dataclass(frozen=True)
class ServerSettings:
    host: str = setting("127.0.0.1", "Address to listen on.")
    port: int = port_setting(50051, "gRPC port.")
    http_port: int = port_setting(8000, "Port for probes, metrics and the OpenAI routes.")
    transport: Literal["auto", "ucx", "grpc"] = setting(
        "auto", "KV transfer transport. auto is UCX if both servers can load it, else gRPC."
    )
    ucx_library: str | None = setting(None, "Path of the libucp.so.0 to load.")
    require_lane: str | None = setting(
        None, "Refuse to start, or to use a node, without this UCX lane: rdma, cuda_ipc, tcp..."
    )
    kv_store: tuple[str, ...] = setting(
        (),
        "Also keep KV in this store: file:PATH or redis://HOST:PORT. Repeatable, nearest first.",
        check=check_store_url,
    )
    kv_store_size: str = setting("20GB", "The most KV in each file: store.", check=parse_size)
    kv_host_cache: str | None = setting(
        None, "Also keep KV in this much pinned host memory, such as 64GB.", check=parse_size
    )
    kv_connector: tuple[str, ...] = setting(
        (), "Also keep KV in a tier of your own: FILE.py:Class or module:Class. Repeatable."
    )
    max_connection_age: float | None = setting(
        None,
        "Seconds after which a client must reconnect for its next call, to rebalance load.",
        min=1,
    )
    tls_cert: str | None = setting(None, "Serve over TLS, with this PEM certificate chain.")
    tls_key: str | None = setting(None, "The private key of --tls-cert.")
    tls_client_ca: str | None = setting(
        None, "Require client certificates signed by these CAs (mutual TLS)."
    )
    tls_ca: str | None = setting(None, "Connect to decode nodes over TLS, trusting these CAs.")
    tls_server_name: str | None = setting(
        None, "The name in the decode nodes' certificates. Default: each node's address."
    )
    api_key_file: str | None = setting(None, "API keys, one per line. Or set KVRELAY_API_KEY.")
    admin_key_file: str | None = setting(None, "Keys for AdminService. Or set KVRELAY_ADMIN_KEY.")
    node_secret_file: str | None = setting(
        None, "The secret that prefill servers and decode nodes share. Or set KVRELAY_NODE_SECRET."
    )
    allowed_origins: tuple[str, ...] = setting(
        (),
        "Let web pages of this origin call the HTTP routes (CORS), such as https://app.example, "
        "or * for all. Repeatable.",
        check=check_origin,
    )
    otlp_endpoint: str | None = setting(
        None, "Send traces to this OTLP gRPC collector, such as http://collector:4317."
    )
    vllm_metrics: bool = setting(
        False, "Also export the vllm: metrics that gateways and dashboards read."
    )
    log_format: Literal["text", "json"] = setting("text", "json writes one object per line.")
    log_requests: bool = setting(False, "Log each request's TTFT, stages and route as it ends.")
    summary_interval: float = setting(
        10.0, "Seconds between the summary lines of a busy server. 0 for none.", min=0
    )
    grace_period: float = setting(30.0, "Seconds that requests get to finish on SIGTERM.", min=0)
    step_timeout: float = setting(
        120.0, "The server exits if one engine step takes more seconds than this.", min=1
    )
    engine_process: Literal["auto", "on", "off"] = setting(
        "auto", "Run the engine in a process of its own. auto: on a GPU, or with --api-workers."
    )
    admin: Literal["auto", "on", "off"] = setting(
        "auto", "Offer AdminService. auto: only with an admin key, or on a loopback --host."
    )
    log_level: Literal["debug", "info", "warning", "error"] = setting(
        "info", "debug logs every stage of every request."
    )

    @property
    def has_tiers(self) -> bool:
        return bool(self.kv_store or self.kv_host_cache or self.kv_connector)

    @property
    def on_loopback(self) -> bool:
        return bool(re.fullmatch(r"localhost|::1|127(\.\d+){3}", self.host))


@dataclass(frozen=True)
class PrefillSettings:
    decode: str = setting(
        "127.0.0.1:50052",
        "Decode nodes: host:port,host:port; file:PATH; dns:name:port; or k8s:namespace/service.",
    )
    local_only: bool = setting(False, "Prefill and decode here; never use a decode node.")
    fallback: bool = setting(False, "Decode a request here when no decode node takes it.")
    balancer: Literal["weighted", "round-robin"] = setting(
        "weighted", "How a decode node is picked."
    )
    split: Literal["always", "auto", "elastic"] = setting(
        "always",
        "When to decode on a decode node. auto decodes here if the prompt is short or cached "
        "and this server is idle. elastic lets each role take the other's work to meet the "
        "latency targets.",
    )
    target_ttft: float | None = setting(
        None,
        "Time to first token that --split elastic aims for, in seconds. Default: derived from "
        "measured step times.",
        min=0,
        min_open=True,
    )
    target_itl: float | None = setting(
        None,
        "Inter-token latency to keep, in seconds. It sizes prefill chunks, on a local server too. "
        "Default: with --split elastic, derived from measured step times; otherwise none.",
        min=0,
        min_open=True,
    )
    split_min_tokens: int = setting(
        256, "With --split auto, split a prompt with at least this many uncached tokens.", min=1
    )
    api_workers: int = setting(
        1,
        "Processes that tokenize, detokenize and hold the clients' connections, on the same ports.",
        min=1,
        max=64,
    )
    max_requests: int = setting(4096, "Maximum requests at once, running or waiting.", min=1)
    max_wait: float = setting(
        120.0,
        "Seconds that a request may wait in the queue or for KV blocks.",
        min=0,
        min_open=True,
    )
    node_wait: float = setting(
        0.0,
        "Seconds that a running request waits for a decode node, after it has lost the last one.",
        min=0,
    )
    max_attempts: int = setting(8, "A request fails after this many decode node faults.", min=1)
    retry_budget: float = setting(
        30.0, "Seconds for which a failing placement on decode nodes is retried.", min=0
    )
    transfer_checksum: bool = setting(False, "Check KV on arrival, and send it again if damaged.")
    slow_reader_timeout: float = setting(
        60.0, "Drop a client that reads nothing for this many seconds.", min=1
    )
    max_sessions: int = setting(1024, "Maximum sessions open at once.", min=0)
    response_store_size: str = setting(
        "256MB", "Memory for the responses that /v1/responses stores.", check=parse_size
    )
    phases: bool = setting(
        False, "Offer PhaseService. Only for trusted routers: its handles hold KV blocks."
    )
    generation_config: Literal["model", "none"] = setting(
        "model", "Whether sampling defaults come from the model's generation_config.json."
    )
    log_prompts: bool = setting(False, "Log each request's prompt and answer.")
    chat_template: str | None = setting(None, "A Jinja chat template, or a file that holds one.")
    tool_call_parser: Literal[
        "auto",
        "hermes",
        "llama3_json",
        "mistral",
        "qwen3_coder",
        "glm45",
        "glm47",
        "deepseek_v3",
        "deepseek_v31",
        "harmony",
    ] = setting("auto", "The model's tool call format. auto detects it from the chat template.")

    @property
    def is_elastic(self) -> bool:
        return self.split == "elastic" and not self.local_only

    @property
    def falls_back(self) -> bool:
        """Whether a request that no decode node takes is decoded here."""
        return self.fallback or self.is_elastic


@dataclass(frozen=True)
class DecodeSettings:
    data_port: int = port_setting(0, "Port for incoming KV transfers.")
    advertise_host: str | None = setting(
        None,
        "Host at which prefill servers open data links. Default: where they reached this node.",
    )
    lease_timeout: float = setting(
        10.0,
        "A lease on KV blocks ends if its prefill server is silent for this many seconds.",
        min=2,
    )
