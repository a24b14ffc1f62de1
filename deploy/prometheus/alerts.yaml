# `namespace` and `service` keep deployments apart on Kubernetes, and are absent elsewhere.
groups:
  - name: sparch
    rules:
      - alert: SparchDown
        expr: up{job="sparch"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."

      - alert: SparchNotReady
        expr: sparch_ready == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is not ready. See its log."

      - alert: SparchNoReplicaReady
        expr: |
          count by (namespace, service) (up{job="sparch"})
            unless count by (namespace, service) (sparch_ready == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica is ready.

      # A pod that is gone leaves no series, not even `up`. The first part finds a deployment that
      # vanished within the hour, beside others. The chart narrows the second to its own release.
      - alert: SparchNoReplicas
        expr: |
          (count by (namespace, service) (last_over_time(up{job="sparch"}[1h]))
              unless count by (namespace, service) (up{job="sparch"}))
            or count by (namespace, service) (absent(up{job="sparch"}))
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Prometheus finds no replica to scrape.

      - alert: SparchErrors
        expr: |
          sum by (namespace, service, model)
              (rate(sparch_requests_total{code!~"OK|CANCELLED|INVALID_ARGUMENT|NOT_FOUND|RESOURCE_EXHAUSTED"}[5m]))
            / sum by (namespace, service, model) (rate(sparch_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $value | humanizePercentage }} of calls to "{{ $labels.model }}" fail in the server.'

      # Not by model: calls that reach none have no model's name.
      - alert: SparchBadRequests
        expr: |
          sum by (namespace, service) (rate(sparch_requests_total{code=~"INVALID_ARGUMENT|NOT_FOUND"}[5m]))
            / sum by (namespace, service) (rate(sparch_requests_total[5m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls are invalid, or name a model that is not served."

      - alert: SparchOverloaded
        expr: |
          sum by (namespace, service) (rate(sparch_requests_total{code="RESOURCE_EXHAUSTED"}[5m]))
            / sum by (namespace, service) (rate(sparch_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls are refused for lack of room. Add replicas."

      - alert: SparchSlow
        expr: |
          histogram_quantile(0.99,
            sum by (namespace, service, model, le) (rate(sparch_request_duration_seconds_bucket[5m]))) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'The p99 of "{{ $labels.model }}" is over 50 ms.'

      # Over a window, because each new try leaves the state for a while.
      - alert: SparchLoadFailed
        expr: max_over_time(sparch_model_state{state=~"failed|no_room"}[5m]) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'Version {{ $labels.version }} of "{{ $labels.model }}" does not load. `sparch status` says why.'

      - alert: SparchModelFilesDamaged
        expr: sparch_model_files_intact == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'Version {{ $labels.version }} of "{{ $labels.model }}" is served, but would not load again.'

      - alert: SparchUpdatesBlocked
        expr: sparch_update_blocked == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'The next update of "{{ $labels.model }}" cannot be applied: {{ $labels.reason }}.'

      # The freshest version, since a spare one gets no more updates.
      - alert: SparchUpdatesStale
        expr: min without (version) (sparch_update_age_seconds) > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '"{{ $labels.model }}" has had no update for an hour on {{ $labels.instance }}.'

      - alert: SparchIdsOutOfRange
        expr: |
          sum by (namespace, service, model, feature) (rate(sparch_feature_out_of_range_ids_total[5m]))
            / sum by (namespace, service, model, feature) (rate(sparch_feature_ids_total[5m])) > 0.01
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | humanizePercentage }} of the ids of "{{ $labels.feature }}" are outside their table.'

      - alert: SparchCacheHitRateLow
        expr: |
          sum by (namespace, service, model, table) (rate(sparch_cache_lookups_total{outcome="hit"}[5m]))
            / sum by (namespace, service, model, table) (rate(sparch_cache_lookups_total[5m])) < 0.7
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: 'The cache of "{{ $labels.table }}" has {{ $value | humanizePercentage }} of the rows asked for.'

      - alert: SparchMemoryNearBudget
        expr: sparch_model_memory_bytes / sparch_memory_budget_bytes > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Models take {{ $value | humanizePercentage }} of the memory budget of {{ $labels.instance }}."
