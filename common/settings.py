"""Every server setting, with its default and its help. The command line is made from these."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

T = TypeVar("T")

MAX_RANKS = 32


def setting(default: T, help: str, **limits: Any) -> T:
    """A field that is also a flag. `limits` are the bounds of a number: min, max and min_open."""
    return field(default=default, metadata={"help": help, "limits": limits})


def port_setting(default: int, help: str) -> int:
    return setting(default, f"{help} 0 takes a free one.", min=0, max=65535)


@dataclass(frozen=True)
class EngineSettings:
    model: str = setting("HuggingFaceTB/SmolLM2-135M-Instruct", "Hub name or folder.")
    revision: str | None = setting(None, "Branch, tag or commit of a hub model.")
    served_model_name: str | None = setting(
        None, "The model's name in the OpenAI routes, logs and metrics. Default: --model."
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = setting(
        "auto", "Type of the weights and the KV cache. auto is the checkpoint's."
    )
    device: str = setting("auto", "auto, cpu, cuda or cuda:N.")
    kernels: Literal["auto", "reference", "avx2", "avx512"] = setting(
        "auto", "auto takes the fastest for the device; reference is plain torch."
    )
    enforce_eager: bool = setting(False, "On a GPU, do not replay short steps as CUDA graphs.")
    threads: int | None = setting(
        None, "Compute threads of a rank. Default: its share of the usable cores.", min=1, max=1024
    )
    tensor_parallel: int = setting(
        1, "Ranks that share the model, each a process and a GPU.", min=1, max=MAX_RANKS
    )
    lora: tuple[str, ...] = setting((), "A PEFT adapter, NAME=PATH. Repeatable.")
    max_loras: int = setting(64, "Most adapters loaded at once.", min=0)
    logits_processor: tuple[str, ...] = setting(
        (),
        "A logits processor that requests may name: NAME=FILE.py:function or "
        "NAME=module:function. Repeatable.",
    )
    kv_blocks: int | None = setting(
        None, "Blocks in the KV pool. Default: sized from free memory.", min=1
    )
    block_size: int = setting(16, "Tokens in a KV block.", min=1, max=1024)
    max_model_len: int | None = setting(
        None, "Most tokens in a request, prompt and output. Default: the model's.", min=2
    )
    max_num_seqs: int = setting(256, "Most choices that hold KV blocks at once.", min=1)
    max_num_batched_tokens: int | None = setting(
        None, "Most tokens in one step. Default: 512 on a CPU, 8192 on a GPU.", min=1
    )
    max_stall_tokens: int | None = setting(
        None,
        "Most prompt tokens in a step that also generates. Default: 48 on a CPU, 2048 on a GPU.",
        min=1,
    )
    gpu_memory_utilization: float = setting(
        0.9, "Share of the GPU's memory for this server.", min=0, min_open=True, max=1
    )
    cpu_memory_utilization: float = setting(
        0.3, "Share of free memory for a KV pool on the CPU.", min=0, min_open=True, max=1
    )


PREFILL_ONLY = ("api_key_file", "tls_ca", "tls_server_name", "max_connection_age")


@dataclass(frozen=True)
class ServerSettings:
    host: str = setting("127.0.0.1", "Address to listen on.")
    port: int = port_setting(50051, "gRPC port.")
    http_port: int = port_setting(8000, "Port for probes, metrics and the OpenAI routes.")
    transport: Literal["auto", "ucx", "grpc"] = setting(
        "auto", "How KV moves. auto is UCX where both servers load it, else gRPC."
    )
    ucx_library: str | None = setting(None, "Path of the libucp.so.0 to load.")
    require_lane: str | None = setting(
        None, "Refuse to start, or to use a node, without this UCX lane: rdma, cuda_ipc, tcp..."
    )
    max_connection_age: float | None = setting(
        None, "Seconds after which a client reconnects for its next call, so load spreads.", min=1
    )
    tls_cert: str | None = setting(None, "Serve over TLS, with this PEM certificate chain.")
    tls_key: str | None = setting(None, "That certificate's key.")
    tls_client_ca: str | None = setting(
        None, "Require callers' certificates from these authorities."
    )
    tls_ca: str | None = setting(None, "Reach decode nodes over TLS, trusting these authorities.")
    tls_server_name: str | None = setting(
        None, "The name in the decode nodes' certificates. Default: each one's address."
    )
    api_key_file: str | None = setting(None, "Clients' keys, one a line. Or set KVRELAY_API_KEY.")
    admin_key_file: str | None = setting(None, "Keys to AdminService. Or set KVRELAY_ADMIN_KEY.")
    node_secret_file: str | None = setting(
        None, "The secret between the roles. Or set KVRELAY_NODE_SECRET."
    )
    otlp_endpoint: str | None = setting(
        None, "Send traces to this OTLP gRPC collector, such as http://collector:4317."
    )
    vllm_metrics: bool = setting(False, "Also export the vllm: gauges that gateways read.")
    log_format: Literal["text", "json"] = setting("text", "json writes an object a line.")
    log_requests: bool = setting(False, "Log a line for each request as it ends.")
    summary_interval: float = setting(
        10.0, "Seconds between the summary lines of a busy server. 0 for none.", min=0
    )
    grace_period: float = setting(30.0, "Seconds that requests get to finish on SIGTERM.", min=0)
    step_timeout: float = setting(
        120.0, "Seconds of one engine step after which the server gives up and exits.", min=1
    )
    admin: Literal["auto", "on", "off"] = setting(
        "auto", "Offer AdminService. auto: with an administration key, or on a loopback --host."
    )
    log_level: Literal["debug", "info", "warning", "error"] = setting(
        "info", "debug logs every stage of every request."
    )

    @property
    def on_loopback(self) -> bool:
        return bool(re.fullmatch(r"localhost|::1|127(\.\d+){3}", self.host))


@dataclass(frozen=True)
class PrefillSettings:
    decode: str = setting(
        "127.0.0.1:50052",
        "Decode nodes: host:port,host:port; file:PATH; dns:name:port; or k8s:namespace/service.",
    )
    local_only: bool = setting(False, "Never use a decode node.")
    fallback: bool = setting(False, "Finish a request here when no decode node takes it.")
    balancer: Literal["weighted", "round-robin"] = setting("weighted", "How a node is picked.")
    split: Literal["always", "auto"] = setting(
        "always", "auto keeps a short or cached prompt here while this server is idle."
    )
    split_min_tokens: int = setting(
        256, "Under --split auto, the uncached prompt tokens from which to split.", min=1
    )
    max_requests: int = setting(4096, "Most requests held at once, running or waiting.", min=1)
    max_wait: float = setting(
        120.0, "Seconds that a request may wait for a turn or for room.", min=0, min_open=True
    )
    max_attempts: int = setting(8, "A request fails at this many decode node faults.", min=1)
    retry_budget: float = setting(
        30.0, "Seconds of failed attempts after which a placement gives up.", min=0
    )
    transfer_checksum: bool = setting(False, "Check KV on arrival, and send it again if damaged.")
    slow_reader_timeout: float = setting(
        60.0, "Seconds of not reading after which a client is dropped.", min=1
    )
    max_sessions: int = setting(1024, "Most sessions open at once.", min=0)
    phases: bool = setting(False, "Offer PhaseService, whose handles hold KV, to trusted routers.")
    generation_config: Literal["model", "none"] = setting(
        "model", "Whether sampling defaults come from the model's generation_config.json."
    )
    log_prompts: bool = setting(False, "Log each request's prompt and answer.")
    chat_template: str | None = setting(None, "A Jinja chat template, or a file that holds one.")
    tool_call_parser: Literal["auto", "hermes", "llama3_json", "mistral"] = setting(
        "auto", "How the model writes tool calls. auto goes by the chat template."
    )


@dataclass(frozen=True)
class DecodeSettings:
    data_port: int = port_setting(0, "Port where KV arrives.")
    advertise_host: str | None = setting(
        None, "Where to send KV. Default: the address at which a prefill server reached this node."
    )
    lease_timeout: float = setting(
        10.0, "Seconds of a prefill server's silence that end its lease.", min=2
    )
