# For targets with the labels job="kvrelay" and role, which components/pod-monitor sets.
groups:
  - name: kvrelay
    rules:
      - alert: KvrelayDown
        expr: up{job="kvrelay"} == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} cannot be scraped."}
      - alert: KvrelayNoDecodeNode
        expr: kvrelay_decode_nodes_usable == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} can use no decode node. `kvrelay status` says why."}
      - alert: KvrelayRequestsFailing
        expr: >-
          sum(rate(kvrelay_errors_total{role="prefill", reason=~"internal|no_decode_node|connect.*|node_.*|allocation_refused|transfer_failed|fatal_to_nodes"}[5m]))
          / sum(rate(kvrelay_requests_ended_total{role="prefill"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: Over 1% of requests fail through no fault of their own.}
      - alert: KvrelayOverloaded
        expr: sum(rate(kvrelay_errors_total{role="prefill", reason=~"queue_full|waited_too_long"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: Requests are refused for lack of room. Add servers.}
      - alert: KvrelayFailovers
        expr: sum(rate(kvrelay_failovers_total[5m]) + rate(kvrelay_retries_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: Decode nodes keep failing. Read their crash reports.}
      - alert: KvrelayEvictions
        expr: sum(rate(kvrelay_evictions_total{role="decode"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: Decode nodes keep preempting requests for lack of KV blocks. Add nodes or memory.}
      - alert: KvrelaySlowFirstToken
        expr: histogram_quantile(0.9, sum by (le) (rate(kvrelay_first_token_seconds_bucket[5m]))) > 8
        for: 10m
        labels: {severity: warning}
        annotations: {summary: The p90 TTFT is over 8 s. The stage histograms show where the time goes.}
