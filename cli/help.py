"""Commands and flags whose help is grouped by topic."""

import importlib
from collections import UserDict
from collections.abc import Mapping, Sequence
from typing import Any

import click

from cli import config

GENERAL = "General"
# The headings of `--help`, in order, and the settings under each.
TOPICS = {
    "Model": "model revision served_model_name dtype max_model_len lora max_loras logits_processor "
    "generation_config chat_template tool_call_parser",
    "Listening": "host port http_port data_port advertise_host max_connection_age phases "
    "api_workers",
    "Routing": "decode local_only fallback balancer split split_min_tokens target_ttft target_itl",
    "Compute": "device kernels enforce_eager threads tensor_parallel expert_parallel "
    "engine_process max_num_seqs max_num_batched_tokens max_stall_tokens",
    "Speculative decoding": "speculative draft_model draft_quantization num_speculative_tokens "
    "fixed_speculation",
    "Memory": "kv_blocks block_size gpu_memory_utilization cpu_memory_utilization",
    "Cache tiers": "kv_store kv_store_size kv_host_cache kv_connector",
    "KV transfer": "transport ucx_library require_lane transfer_checksum",
    "Limits and timeouts": "max_requests max_sessions response_store_size max_wait node_wait "
    "max_attempts retry_budget "
    "slow_reader_timeout lease_timeout step_timeout grace_period",
    "Security": "api_key_file admin admin_key_file node_secret_file tls_cert tls_key "
    "tls_client_ca tls_ca tls_server_name allowed_origins",
    "Logs, metrics and traces": "log_level log_format log_requests log_prompts summary_interval "
    "vllm_metrics otlp_endpoint",
}


class Flag(click.Option):
    def __init__(self, *arguments: Any, topic: str = GENERAL, **details: Any) -> None:
        super().__init__(*arguments, **details)
        self.topic = topic

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        record = super().get_help_record(ctx)
        if record and self.is_flag:  # --config explains the --no- forms, once for all of them.
            return self.opts[0], self.help or ""
        return record

    def get_error_hint(self, ctx: click.Context | None) -> str:
        return config.origin(ctx, self.name) or f"'{self.opts[0]}'"


class Subcommand(click.Command):
    """Takes --config besides its own flags."""

    def __init__(self, *arguments: Any, **details: Any) -> None:
        super().__init__(*arguments, **details)
        self.params.append(config.option())

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        topics: dict[str, list[tuple[str, str]]] = {}
        for param in self.get_params(ctx):
            if isinstance(param, click.Option) and (record := param.get_help_record(ctx)):
                topics.setdefault(getattr(param, "topic", GENERAL), []).append(record)
        # The command's own topics come first.
        last = [*TOPICS, GENERAL]
        for topic in sorted(topics, key=lambda name: last.index(name) if name in last else -1):
            with formatter.section(topic):
                formatter.write_dl(topics[topic])


class _ImportedOnUse(UserDict[str, Any]):
    """Maps a command's name to the command, and imports its module only on lookup."""

    def __getitem__(self, name: str) -> Any:
        return getattr(importlib.import_module(self.data[name]), name.replace("-", "_"))


class Program(click.Group):
    """`topics` has the name, module and summary of each command. Listing them imports none."""

    def __init__(
        self, topics: Mapping[str, Sequence[tuple[str, str, str]]], **details: Any
    ) -> None:
        modules = {name: module for rows in topics.values() for name, module, _ in rows}
        super().__init__(commands=_ImportedOnUse(modules), **details)
        self._topics = topics

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for topic, rows in self._topics.items():
            with formatter.section(topic):
                formatter.write_dl([(name.ljust(width), summary) for name, _, summary in rows])
