"""Defaults for the sampling parameters that a request leaves unset, from generation_config.json."""

import logging
from collections.abc import Mapping
from typing import Any

from common.errors import RequestFailure
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.input.validation import enforce, sampling_rules

log = logging.getLogger(__name__)

NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


def sampling_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    configured = {name: generation_config.get(name) for name in NEUTRAL}
    if generation_config.get("do_sample") is False:
        configured["temperature"] = 0.0
    defaults = dict(NEUTRAL)
    for name, value in configured.items():
        if value is None:
            continue
        try:
            enforce(sampling_rules(pb.Sampling(**{name: value}), max_choices=1))
        except (RequestFailure, TypeError, ValueError, OverflowError) as error:
            log.warning("generation_config.json: its %s is ignored: %s", name, error)
        else:
            defaults[name] = max(0, value)
    if changed := [f"{name} {value}" for name, value in defaults.items() if value != NEUTRAL[name]]:
        log.info("sampling defaults, from generation_config.json: %s", ", ".join(changed))
    return defaults
