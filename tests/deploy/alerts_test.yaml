# For `promtool test rules`. Each test has series that must fire, beside ones that must not.
rule_files: [../../deploy/prometheus/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: health
    interval: 1m
    input_series:
      - {series: 'up{job="sparch",service="a",instance="down"}', values: 0x40}
      - {series: 'up{job="sparch",service="b",instance="stuck"}', values: 1x40}
      - {series: 'up{job="sparch",service="b",instance="slow"}', values: 1x40}
      - {series: 'up{job="other",service="c",instance="other"}', values: 0x40}
      - {series: 'sparch_ready{service="b",instance="stuck"}', values: 0x40}
      - {series: 'sparch_ready{service="b",instance="slow"}', values: 0x20 1x20}
    alert_rule_test:
      - {alertname: SparchDown, eval_time: 4m}
      - alertname: SparchDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: sparch, service: a, instance: down}
            exp_annotations: {summary: down cannot be scraped.}
      - {alertname: SparchNotReady, eval_time: 20m}
      - alertname: SparchNotReady
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, service: b, instance: stuck}
            exp_annotations: {summary: stuck is not ready. See its log.}
      - alertname: SparchNoReplicaReady
        eval_time: 2m
        exp_alerts:
          - &none_ready
            exp_labels: {severity: critical, service: a}
            exp_annotations: {summary: No replica is ready.}
          - exp_labels: {severity: critical, service: b}
            exp_annotations: {summary: No replica is ready.}
      - {alertname: SparchNoReplicaReady, eval_time: 25m, exp_alerts: [*none_ready]}

  - name: the pods of one deployment go, and those of another are replaced
    interval: 1m
    input_series:
      - {series: 'up{job="sparch",service="gone",instance="a"}', values: 1x4 stale}
      - {series: 'up{job="sparch",service="gone",instance="b"}', values: 1x9 stale}
      - {series: 'up{job="sparch",service="rolled",instance="old"}', values: 1x9 stale}
      - {series: 'up{job="sparch",service="rolled",instance="new"}', values: _x11 1x20}
    alert_rule_test:
      - {alertname: SparchNoReplicas, eval_time: 11m}
      - alertname: SparchNoReplicas
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, service: gone}
            exp_annotations: &no_replicas {summary: Prometheus finds no replica to scrape.}

  - name: every pod goes, and stays away
    interval: 1m
    input_series:
      - {series: 'up{job="sparch",instance="a"}', values: 1x9 stale}
      - {series: 'up{job="other",instance="other"}', values: 1x120}
    alert_rule_test:
      - {alertname: SparchNoReplicas, eval_time: 11m}
      - alertname: SparchNoReplicas
        eval_time: 12m
        exp_alerts: &all_gone [{exp_labels: {severity: critical}, exp_annotations: *no_replicas}]
      - {alertname: SparchNoReplicas, eval_time: 120m, exp_alerts: *all_gone}

  - name: each code counts for one alert
    interval: 1m
    input_series:
      - {series: 'sparch_requests_total{service="a",model="m",code="OK"}', values: 0+900x30}
      - {series: 'sparch_requests_total{service="a",model="m",code="UNAVAILABLE"}', values: 0+100x30}
      - {series: 'sparch_requests_total{service="b",model="m",code="OK"}', values: 0+700x30}
      - {series: 'sparch_requests_total{service="b",model="m",code="INVALID_ARGUMENT"}', values: 0+100x30}
      - {series: 'sparch_requests_total{service="b",model="",code="NOT_FOUND"}', values: 0+200x30}
      - {series: 'sparch_requests_total{service="c",model="m",code="OK"}', values: 0+800x30}
      - {series: 'sparch_requests_total{service="c",model="",code="RESOURCE_EXHAUSTED"}', values: 0+200x30}
      - {series: 'sparch_requests_total{service="d",model="m",code="OK"}', values: 0+800x30}
      - {series: 'sparch_requests_total{service="d",model="m",code="CANCELLED"}', values: 0+150x30}
      - {series: 'sparch_requests_total{service="d",model="m",code="INVALID_ARGUMENT"}', values: 0+40x30}
      - {series: 'sparch_requests_total{service="d",model="m",code="DATA_LOSS"}', values: 0+5x30}
      - {series: 'sparch_requests_total{service="d",model="m",code="RESOURCE_EXHAUSTED"}', values: 0+5x30}
    alert_rule_test:
      - alertname: SparchErrors
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, service: a, model: m}
            exp_annotations: {summary: 10% of calls to "m" fail in the server.}
      - alertname: SparchBadRequests
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, service: b}
            exp_annotations: {summary: "30% of calls are invalid, or name a model that is not served."}
      - alertname: SparchOverloaded
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, service: c}
            exp_annotations: {summary: 20% of calls are refused for lack of room. Add replicas.}

  - name: latency
    interval: 1m
    input_series:
      - {series: 'sparch_request_duration_seconds_bucket{model="slow",le="0.05"}', values: 0+980x20}
      - {series: 'sparch_request_duration_seconds_bucket{model="slow",le="0.1"}', values: 0+1000x20}
      - {series: 'sparch_request_duration_seconds_bucket{model="slow",le="+Inf"}', values: 0+1000x20}
      - {series: 'sparch_request_duration_seconds_bucket{model="fast",le="0.05"}', values: 0+995x20}
      - {series: 'sparch_request_duration_seconds_bucket{model="fast",le="0.1"}', values: 0+1000x20}
      - {series: 'sparch_request_duration_seconds_bucket{model="fast",le="+Inf"}', values: 0+1000x20}
      - {series: 'sparch_request_duration_seconds_bucket{model="idle",le="0.1"}', values: 0x20}
      - {series: 'sparch_request_duration_seconds_bucket{model="idle",le="+Inf"}', values: 0x20}
    alert_rule_test:
      - alertname: SparchSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, model: slow}
            exp_annotations: {summary: The p99 of "slow" is over 50 ms.}

  - name: versions
    interval: 1m
    input_series:
      - {series: 'sparch_model_state{model="m",version="1",state="ready"}', values: 1x15}
      # Failed while it was being copied; tried again and again; too large.
      - {series: 'sparch_model_state{model="m",version="2",state="failed"}', values: 1 1 stale}
      - {series: 'sparch_model_state{model="m",version="3",state="failed"}', values: 1 stale 1 1 stale 1x4 stale 1x5}
      - {series: 'sparch_model_state{model="m",version="4",state="no_room"}', values: 1x15}
      - {series: 'sparch_model_files_intact{model="m",version="1"}', values: 0x15}
      - {series: 'sparch_model_files_intact{model="n",version="1"}', values: 1x15}
    alert_rule_test:
      - alertname: SparchLoadFailed
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, model: m, version: "3", state: failed}
            exp_annotations: {summary: Version 3 of "m" does not load. `sparch status` says why.}
          - exp_labels: {severity: warning, model: m, version: "4", state: no_room}
            exp_annotations: {summary: Version 4 of "m" does not load. `sparch status` says why.}
      - alertname: SparchModelFilesDamaged
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, model: m, version: "1"}
            exp_annotations: {summary: 'Version 1 of "m" is served, but would not load again.'}

  - name: updates
    interval: 1m
    input_series:
      - {series: 'sparch_update_blocked{model="m",reason="damaged"}', values: 1x10}
      - {series: 'sparch_update_blocked{model="n",reason="gap"}', values: _x4 1 1 stale}
      - {series: 'sparch_update_age_seconds{instance="i",model="m",version="1"}', values: 4000+60x10}
      - {series: 'sparch_update_age_seconds{instance="i",model="n",version="1"}', values: 4000+60x10}
      - {series: 'sparch_update_age_seconds{instance="i",model="n",version="2"}', values: 30x10}
    alert_rule_test:
      - alertname: SparchUpdatesBlocked
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, model: m, reason: damaged}
            exp_annotations: {summary: 'The next update of "m" cannot be applied: damaged.'}
      - alertname: SparchUpdatesStale
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: i, model: m}
            exp_annotations: {summary: '"m" has had no update for an hour on i.'}

  - name: ids, caches and memory
    interval: 1m
    input_series:
      - {series: 'sparch_feature_ids_total{feature="bad"}', values: 0+1000x40}
      - {series: 'sparch_feature_out_of_range_ids_total{feature="bad"}', values: 0+20x40}
      - {series: 'sparch_feature_ids_total{feature="good"}', values: 0+1000x40}
      - {series: 'sparch_feature_out_of_range_ids_total{feature="good"}', values: 0+5x40}
      - {series: 'sparch_cache_lookups_total{table="cold",outcome="hit"}', values: 0+600x40}
      - {series: 'sparch_cache_lookups_total{table="cold",outcome="miss"}', values: 0+400x40}
      - {series: 'sparch_cache_lookups_total{table="hot",outcome="hit"}', values: 0+800x40}
      - {series: 'sparch_cache_lookups_total{table="hot",outcome="miss"}', values: 0+200x40}
      - {series: 'sparch_cache_lookups_total{table="idle",outcome="hit"}', values: 0x40}
      - {series: 'sparch_cache_lookups_total{table="idle",outcome="miss"}', values: 0x40}
      - {series: 'sparch_model_memory_bytes{instance="full"}', values: 95x40}
      - {series: 'sparch_memory_budget_bytes{instance="full"}', values: 100x40}
      - {series: 'sparch_model_memory_bytes{instance="roomy"}', values: 85x40}
      - {series: 'sparch_memory_budget_bytes{instance="roomy"}', values: 100x40}
    alert_rule_test:
      - alertname: SparchIdsOutOfRange
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, feature: bad}
            exp_annotations: {summary: 2% of the ids of "bad" are outside their table.}
      - alertname: SparchCacheHitRateLow
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, table: cold}
            exp_annotations: {summary: The cache of "cold" has 60% of the rows asked for.}
      - alertname: SparchMemoryNearBudget
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, instance: full}
            exp_annotations: {summary: Models take 95% of the memory budget of full.}
