"""What each of vLLM's flags becomes. A converter raises `ValueError`, saying what to do instead."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from common.settings import EngineSettings

Arity = Literal["switch", "one", "many"]


class Rule(NamedTuple):
    arity: Arity
    convert: Callable[..., list[str]]  # from the flag's values to arguments of `up`


class NoEffect(Exception):
    """The flag is accepted, for this reason."""


SHORT = {
    "-tp": "tensor-parallel-size",
    "-dp": "data-parallel-size",
    "-pp": "pipeline-parallel-size",
    "-ep": "enable-expert-parallel",
    "-q": "quantization",
    "-sc": "speculative-config",
    "-asc": "api-server-count",
}
ENVIRONMENT = {"api-key": "KVRELAY_API_KEY", "hf-token": "HF_TOKEN", "download-dir": "HF_HUB_CACHE"}
DTYPES = {"half": "float16", "float": "float32"}
FROM_CHECKPOINT = (
    "auto-round awq awq_marlin compressed-tensors gptq gptq_marlin modelopt modelopt_fp4 mxfp4"
)
TOOL_PARSERS = {"llama4_json": "llama3_json", "qwen3_xml": "qwen3_coder", "openai": "harmony"}
REASONING_PARSERS = "deepseek_r1 deepseek_v3 glm45 glm47 openai_gptoss qwen3"
ALWAYS_ON = (
    "async-scheduling enable-auto-tool-choice enable-chunked-prefill enable-lora "
    "enable-prefix-caching enable-prompt-tokens-details enable-request-id-headers"
)
# What to do instead of a flag that has no rule.
INSTEAD = {
    "no-enable-prefix-caching": "prefix caching is always on; a request's cache_salt isolates it",
    "no-enable-chunked-prefill": "it is always on, and --max-stall-tokens sizes the chunks",
    "cpu-offload-gb": "weights stay on the device; use --quantization or --tensor-parallel-size",
    "kv-transfer-config": "every request is split already; --kv-store and --kv-connector add tiers",
    "kv-cache-memory-bytes": "use --kv-blocks or --gpu-memory-utilization",
    "kv-offloading-size": "use --kv-host-cache, such as 64GB",
    "seed": "give each request its own seed",
    "tokenizer": "put the tokenizer's files in the model's folder",
    "hf-overrides": "edit config.json in a copy of the model's folder",
    "rope-scaling": "set rope_scaling in config.json, in a copy of the model's folder",
    "override-generation-config": "edit generation_config.json, or set the fields in each request",
    "default-chat-template-kwargs": "set chat_template_kwargs in each request",
    "limit-mm-per-prompt": "the limit is 16 images a request",
    "logits-processors": "use --logits-processor NAME=module:function",
    "long-prefill-token-threshold": "use --max-stall-tokens",
    "compilation-config": "there is nothing to configure; --enforce-eager turns CUDA graphs off",
    "ssl-ca-certs": "--tls-client-ca requires client certificates that these CAs signed",
    "ssl-cert-reqs": "--tls-client-ca requires client certificates",
    "root-path": "strip the prefix in your proxy",
    "middleware": "put a proxy in front of the server",
    "uds": "listen on --host 127.0.0.1",
}


def _renamed(name: str, value: Callable[[str], object] | Mapping[str, str] = str) -> Rule:
    if isinstance(value, Mapping):
        return Rule("one", lambda text: [f"--{name}={value.get(text, text)}"])
    return Rule("one", lambda text: [f"--{name}={value(text)}"])


def _switch(*arguments: str) -> Rule:
    return Rule("switch", lambda: list(arguments))


def _no_effect(why: str, arity: Arity = "one", *, only: str = "", instead: str = "") -> Rule:
    """`only` lists the values that are accepted."""

    def convert(*values: str) -> list[str]:
        if only and values[0] not in only.split():
            raise ValueError(instead)
        raise NoEffect(why)

    return Rule(arity, convert)


def _tokens(text: str) -> object:
    """32k is 32,000, and 32K is 32,768."""
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", text)):
        return text
    return round(float(found[1]) * {"k": 1e3, "K": 1 << 10, "m": 1e6, "M": 1 << 20}[found[2]])


def _max_model_len(text: str) -> list[str]:
    if text in ("-1", "auto"):
        raise NoEffect("a request may always be as long as the model and the KV cache allow")
    return [f"--max-model-len={_tokens(text)}"]


def _max_loras(text: str) -> list[str]:
    """In vLLM it limits the adapters in one step, and here those that are loaded."""
    if text.isdecimal() and int(text) <= EngineSettings.max_loras:
        raise NoEffect(f"{EngineSettings.max_loras} adapters may be loaded, and share a step")
    return [f"--max-loras={text}"]


def _quantization(name: str) -> list[str]:
    if name in ("None", *FROM_CHECKPOINT.split()):
        raise NoEffect("the checkpoint's own format is used")
    if name not in ("int8", "int4", "fp8"):
        raise ValueError("use int8, int4 or fp8 on a 16-bit checkpoint, or a quantised checkpoint")
    return [f"--quantization={name}"]


def _served_model_name(name: str, *more: str) -> list[str]:
    if more:
        raise ValueError("give one name")
    return [f"--served-model-name={name}"]


def _lora_modules(*modules: str) -> list[str]:
    def named(module: str) -> str:
        if not module.lstrip().startswith("{"):
            return module
        fields = _json(module, dict)
        return f"{fields.get('name', '')}={fields.get('path', '')}"

    return [f"--lora={named(module)}" for module in modules]


def _allowed_origins(text: str) -> list[str]:
    origins = _json(text, list) if text.lstrip().startswith("[") else [text]
    return [f"--allowed-origins={origin}" for origin in origins]


def _speculative_config(text: str) -> list[str]:
    config = {name: it for name, it in _json(text, dict).items() if it is not None}
    model = config.pop("model", "")
    method = str(config.pop("method", model if model in ("ngram", "") else "draft_model"))
    if method == "ngram":  # The length of the match is chosen at each step.
        arguments = ["--speculative=ngram"]
        config = {name: it for name, it in config.items() if not name.startswith("prompt_lookup_")}
    elif method == "draft_model" and model:
        arguments = [f"--draft-model={model}"]
    elif method.endswith("mtp") and not model:
        arguments = ["--speculative=draft"]
    else:
        raise ValueError('its method must be "ngram", "mtp", or "draft_model" with a "model"')
    names = {
        "num_speculative_tokens": "num-speculative-tokens",
        "quantization": "draft-quantization",
    }
    if unknown := config.keys() - names.keys():
        raise ValueError(f"leave out {', '.join(sorted(unknown))}")
    return arguments + [f"--{names[name]}={value}" for name, value in config.items()]


def _json(text: str, kind: type) -> Any:
    try:
        if isinstance(value := json.loads(text), kind):
            return value
    except ValueError as error:
        raise ValueError(f"it is not JSON: {error}") from None
    raise ValueError(f"it must be a JSON {'object' if kind is dict else 'array'}")


RULES = {
    "port": _renamed("http-port"),
    "grpc-port": _renamed("port"),
    "tensor-parallel-size": _renamed("tensor-parallel"),
    "data-parallel-size": _renamed("decode-nodes"),
    "enable-expert-parallel": _switch("--expert-parallel"),
    "no-enable-expert-parallel": _switch("--no-expert-parallel"),
    "no-trust-remote-code": _switch(),
    "api-server-count": _renamed("api-workers"),
    "dtype": _renamed("dtype", DTYPES),
    "kv-cache-dtype": _renamed("kv-cache-dtype", {"fp8_e4m3": "fp8"}),
    "quantization": Rule("one", _quantization),
    "max-model-len": Rule("one", _max_model_len),
    "max-num-batched-tokens": _renamed("max-num-batched-tokens", _tokens),
    "num-gpu-blocks-override": _renamed("kv-blocks"),
    "served-model-name": Rule("many", _served_model_name),
    "generation-config": _renamed("generation-config", {"auto": "model", "vllm": "none"}),
    "tool-call-parser": _renamed("tool-call-parser", TOOL_PARSERS),
    "speculative-config": Rule("one", _speculative_config),
    "lora-modules": Rule("many", _lora_modules),
    "max-loras": Rule("one", _max_loras),
    "max-cpu-loras": Rule("one", _max_loras),
    "allowed-origins": Rule("one", _allowed_origins),
    "ssl-certfile": _renamed("tls-cert"),
    "ssl-keyfile": _renamed("tls-key"),
    "shutdown-timeout": _renamed("grace-period"),
    "otlp-traces-endpoint": _renamed("otlp-endpoint"),
    "enable-log-requests": _switch("--log-requests"),
    "no-enable-log-requests": _switch("--no-log-requests"),
    "disable-log-requests": _switch("--no-log-requests"),
    "disable-log-stats": _switch("--summary-interval=0"),
    **dict.fromkeys(ALWAYS_ON.split(), _no_effect("it is always on", "switch")),
    "reasoning-parser": _no_effect(
        "reasoning is always separated",
        only=REASONING_PARSERS,
        instead="leave it out: only <think> sections and Harmony's channels are separated",
    ),
    "trust-remote-code": _no_effect("a checkpoint's code is never run", "switch"),
    "max-lora-rank": _no_effect("adapters of any rank are taken"),
    "swap-space": _no_effect("a preempted request is computed again"),
    "scheduling-policy": _no_effect("a request's priority always counts"),
    "guided-decoding-backend": _no_effect("structured output always uses llguidance"),
    "disable-custom-all-reduce": _no_effect("there is no custom all-reduce", "switch"),
    "uvicorn-log-level": _no_effect("there is no access log"),
    "disable-uvicorn-access-log": _no_effect("there is no access log", "switch"),
    "pipeline-parallel-size": _no_effect(
        "1 is the default", only="1", instead="use --tensor-parallel-size"
    ),
    "distributed-executor-backend": _no_effect(
        "ranks are local processes",
        only="mp uni",
        instead="use `kvrelay up --launcher ray`, or start the ranks with torchrun, mpirun or srun",
    ),
    "load-format": _no_effect(
        "it is detected", only="auto safetensors", instead="use a checkpoint in safetensors"
    ),
    "tokenizer-mode": _no_effect(
        "it is detected", only="auto hf", instead="use a model that has a tokenizer.json"
    ),
}
