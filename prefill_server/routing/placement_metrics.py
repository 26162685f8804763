"""What a placement adds to the server's metrics: cache hits, TTFT, ITL and KV transfer."""

from collections import Counter

from common.observability.telemetry import Telemetry
from prefill_server.request import Request
from serving.ranks import Push


class PlacementMetrics:
    """Totals over a server's placements. Probes are left out."""

    def __init__(self, telemetry: Telemetry) -> None:
        self.deliveries = 0  # of tokens to requests; while it grows, the server is serving
        self.sent_bytes = Counter[str]()  # by transport
        self._telemetry, self._observe_itl = telemetry, telemetry.itl_s.observe

    def note_prompt(self, request: Request, cached_tokens: int) -> None:
        if not request.probe:
            self._telemetry.prompt_tokens.inc(len(request.prompt))
            self._telemetry.cached_tokens.inc(cached_tokens)

    def note_placement(self, request: Request) -> None:
        if not request.probe:
            self._telemetry.placements.labels(request.route.placement).inc()

    def note_delivery(self, request: Request, *, has_tokens: bool) -> None:
        """A delivery has no tokens while only the prompt's logprobs or states have come."""
        if request.probe:
            return
        self.deliveries += 1
        if has_tokens:
            last_s, now_s = request.last_token_s, request.timeline.elapsed_s
            request.last_token_s = now_s
            if last_s is None:
                request.ttft_s = now_s + (request.upstream_s or 0)
                self._telemetry.ttft_s.observe(request.ttft_s)
            else:
                self._observe_itl(now_s - last_s)

    def note_sent(self, request: Request, push: Push, new_bytes: int) -> None:
        request.route.transferred_bytes += new_bytes
        if not request.probe:
            self.sent_bytes[push.link_set.transport] += new_bytes

    def note_transfer(self, request: Request, push: Push) -> None:
        if push.in_flight_s and not request.probe:
            self._telemetry.transfer_bytes.observe(push.size_bytes)
            self._telemetry.transfer_rate.observe(push.size_bytes / push.in_flight_s)
