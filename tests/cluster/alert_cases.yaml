# For `promtool test rules`.
rule_files: [../../charts/tracemill/monitoring/alerts.yaml]
tests:
  - name: a stalled run, and one that is mended in time
    interval: 1m
    input_series:
      - series: 'tracemill_dataset_stalled{dataset_namespace="ns", dataset="a", reason="SecretMissing"}'
        values: 1x10
      - series: 'tracemill_dataset_stalled{dataset_namespace="ns", dataset="mended", reason="SecretMissing"}'
        values: 1 1 1 stale
    alert_rule_test:
      - {alertname: TracemillRunStalled, eval_time: 4m}
      - alertname: TracemillRunStalled
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, dataset_namespace: ns, dataset: a, reason: SecretMissing}
            exp_annotations:
              summary: "a needs a person: SecretMissing."
              description: "Run `kubectl -n ns describe tracedataset a`."

  - name: runs that have no pod or draw nothing, beside a slow, a stalled and a finished one
    interval: 1m
    input_series:
      - series: 'tracemill_dataset_phase{dataset_namespace="ns", dataset="no-pod", phase="Generating"}'
        values: 1x70
      - series: 'tracemill_dataset_phase{dataset_namespace="ns", dataset="hung", phase="Generating"}'
        values: 1x70
      - series: 'tracemill_dataset_phase{dataset_namespace="ns", dataset="slow", phase="Generating"}'
        values: 1x70
      - series: 'tracemill_dataset_phase{dataset_namespace="ns", dataset="stalled", phase="Generating"}'
        values: 1x70
      - series: 'tracemill_dataset_phase{dataset_namespace="ns", dataset="done", phase="Generating"}'
        values: 0x70
      - series: 'tracemill_generate_drawn_rollouts_total{dataset_namespace="ns", dataset="hung"}'
        values: 5x70
      - series: 'tracemill_generate_drawn_rollouts_total{dataset_namespace="ns", dataset="slow"}'
        values: 0x30 1x40
      - series: 'tracemill_dataset_stalled{dataset_namespace="ns", dataset="stalled"}'
        values: 1x70
    alert_rule_test:
      - {alertname: TracemillRunNotProgressing, eval_time: 59m}
      - alertname: TracemillRunNotProgressing
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, dataset_namespace: ns, dataset: no-pod}
            exp_annotations:
              summary: "no-pod has drawn nothing for an hour."
              description: "Run `kubectl -n ns describe tracedataset no-pod`."
          - exp_labels: {severity: warning, dataset_namespace: ns, dataset: hung}
            exp_annotations:
              summary: "hung has drawn nothing for an hour."
              description: "Run `kubectl -n ns describe tracedataset hung`."

  - name: drop rates against the gate or one half, and too few rollouts to tell
    interval: 1m
    input_series:
      - series: 'tracemill_generate_judged_rollouts_total{dataset_namespace="ns", dataset="gated", status="kept"}'
        values: 0+70x20
      - series: 'tracemill_generate_judged_rollouts_total{dataset_namespace="ns", dataset="gated", status="dropped", rule="loop"}'
        values: 0+30x20
      - series: 'tracemill_generate_concurrency{dataset_namespace="ns", dataset="gated"}'
        values: 8x20
      - series: 'tracemill_dataset_min_kept_ratio{dataset_namespace="ns", dataset="gated"}'
        values: 0.8x20
      - series: 'tracemill_generate_judged_rollouts_total{dataset_namespace="ns", dataset="ungated", status="kept"}'
        values: 0+40x20
      - series: 'tracemill_generate_judged_rollouts_total{dataset_namespace="ns", dataset="ungated", status="dropped", rule="loop"}'
        values: 0+60x20
      - series: 'tracemill_generate_concurrency{dataset_namespace="ns", dataset="ungated"}'
        values: 8x20
      - series: 'tracemill_generate_judged_rollouts_total{dataset_namespace="ns", dataset="fine", status="kept"}'
        values: 0+70x20
      - series: 'tracemill_generate_judged_rollouts_total{dataset_namespace="ns", dataset="fine", status="dropped", rule="loop"}'
        values: 0+30x20
      - series: 'tracemill_generate_concurrency{dataset_namespace="ns", dataset="fine"}'
        values: 8x20
      - series: 'tracemill_generate_judged_rollouts_total{dataset_namespace="ns", dataset="expected", status="kept"}'
        values: 0+40x20
      - series: 'tracemill_generate_judged_rollouts_total{dataset_namespace="ns", dataset="expected", status="dropped", rule="loop"}'
        values: 0+60x20
      - series: 'tracemill_generate_concurrency{dataset_namespace="ns", dataset="expected"}'
        values: 8x20
      - series: 'tracemill_dataset_min_kept_ratio{dataset_namespace="ns", dataset="expected"}'
        values: 0.1x20
      - series: 'tracemill_generate_judged_rollouts_total{dataset_namespace="ns", dataset="few", status="kept"}'
        values: 0+0x20
      - series: 'tracemill_generate_judged_rollouts_total{dataset_namespace="ns", dataset="few", status="dropped", rule="loop"}'
        values: 0+5x20
      - series: 'tracemill_generate_concurrency{dataset_namespace="ns", dataset="few"}'
        values: 8x20
    alert_rule_test:
      - {alertname: TracemillHighDropRate, eval_time: 2m}
      - alertname: TracemillHighDropRate
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, dataset_namespace: ns, dataset: gated, rule: loop}
            exp_annotations:
              summary: "The rule loop drops 30% of gated."
              description: "Check the prompt, the sampling and the rule. If this is expected, lower gates.minKeptShare."
          - exp_labels: {severity: warning, dataset_namespace: ns, dataset: ungated, rule: loop}
            exp_annotations:
              summary: "The rule loop drops 60% of ungated."
              description: "Check the prompt, the sampling and the rule. If this is expected, lower gates.minKeptShare."

  - name: failure rates against the gate
    interval: 1m
    input_series:
      - series: 'tracemill_generate_judged_rollouts_total{dataset_namespace="ns", dataset="a", status="kept"}'
        values: 0+90x20
      - series: 'tracemill_generate_judged_rollouts_total{dataset_namespace="ns", dataset="a", status="failed"}'
        values: 0+10x20
      - series: 'tracemill_generate_concurrency{dataset_namespace="ns", dataset="a"}'
        values: 8x20
      - series: 'tracemill_dataset_max_failed_ratio{dataset_namespace="ns", dataset="a"}'
        values: 0.05x20
      - series: 'tracemill_generate_judged_rollouts_total{dataset_namespace="ns", dataset="lenient", status="kept"}'
        values: 0+90x20
      - series: 'tracemill_generate_judged_rollouts_total{dataset_namespace="ns", dataset="lenient", status="failed"}'
        values: 0+10x20
      - series: 'tracemill_generate_concurrency{dataset_namespace="ns", dataset="lenient"}'
        values: 8x20
      - series: 'tracemill_dataset_max_failed_ratio{dataset_namespace="ns", dataset="lenient"}'
        values: 0.2x20
    alert_rule_test:
      - {alertname: TracemillHighFailureRate, eval_time: 2m}
      - alertname: TracemillHighFailureRate
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, dataset_namespace: ns, dataset: a}
            exp_annotations:
              summary: "10% of the rollouts of a fail."
              description: "That is over gates.maxFailedShare, so nothing will be published. Are the prompts too long?"

  - name: idle pods beside busy ones, whether or not vLLM is scraped
    interval: 1m
    input_series:
      - series: 'tracemill_generate_accelerator_chips{dataset_namespace="ns", dataset="a", teacher="t", namespace="ns", pod="never-started"}'
        values: 8x40
      - series: 'tracemill_generate_completion_tokens_total{namespace="ns", pod="never-started"}'
        values: 0x40
      - series: 'tracemill_generate_accelerator_chips{dataset_namespace="ns", dataset="a", teacher="t", namespace="ns", pod="hung"}'
        values: 8x40
      - series: 'tracemill_generate_completion_tokens_total{namespace="ns", pod="hung"}'
        values: 0x40
      - series: 'vllm:generation_tokens_total{namespace="ns", pod="hung"}'
        values: 100x40
      - series: 'tracemill_generate_accelerator_chips{dataset_namespace="ns", dataset="a", teacher="t", namespace="ns", pod="long-replies"}'
        values: 8x40
      - series: 'tracemill_generate_completion_tokens_total{namespace="ns", pod="long-replies"}'
        values: 0x40
      - series: 'vllm:generation_tokens_total{namespace="ns", pod="long-replies"}'
        values: 0+100x40
      - series: 'tracemill_generate_accelerator_chips{dataset_namespace="ns", dataset="a", teacher="t", namespace="ns", pod="not-scraped"}'
        values: 8x40
      - series: 'tracemill_generate_completion_tokens_total{namespace="ns", pod="not-scraped"}'
        values: 0+100x40
      - series: 'tracemill_generate_accelerator_chips{dataset_namespace="ns", dataset="a", teacher="t", namespace="ns", pod="endpoint"}'
        values: 0x40
      - series: 'tracemill_generate_completion_tokens_total{namespace="ns", pod="endpoint"}'
        values: 0x40
    alert_rule_test:
      - {alertname: TracemillAcceleratorIdle, eval_time: 19m}
      - alertname: TracemillAcceleratorIdle
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, dataset_namespace: ns, dataset: a, teacher: t, namespace: ns, pod: never-started}
            exp_annotations:
              summary: "never-started holds 8 chips and has made no token for 20 minutes."
              description: "Run `kubectl -n ns logs never-started -c vllm`."
          - exp_labels: {severity: warning, dataset_namespace: ns, dataset: a, teacher: t, namespace: ns, pod: hung}
            exp_annotations:
              summary: "hung holds 8 chips and has made no token for 20 minutes."
              description: "Run `kubectl -n ns logs hung -c vllm`."

  - name: the operator goes away
    interval: 1m
    input_series:
      - series: tracemill_operator_failed_passes_total
        values: 0x10 stale
    alert_rule_test:
      - {alertname: TracemillOperatorDown, eval_time: 15m}
      - alertname: TracemillOperatorDown
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "The tracemill operator is not being scraped."
              description: "Jobs that are running go on, but no next stage starts while it is down."
