# Prometheus alert rules. The chart can install them, or name this file in `rule_files`.
groups:
  - name: tracemill
    interval: 1m
    rules:
      - alert: TracemillRunStalled
        expr: max by (dataset_namespace, dataset, reason) (tracemill_dataset_stalled) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.dataset }} needs a person: {{ $labels.reason }}."
          description: "Run `kubectl -n {{ $labels.dataset_namespace }} describe tracedataset {{ $labels.dataset }}`."

      # Long enough for a node to arrive, vLLM to start and the first long reply to end.
      - alert: TracemillRunNotProgressing
        expr: |
          max by (dataset_namespace, dataset) (tracemill_dataset_phase{phase="Generating"}) == 1
          unless on (dataset_namespace, dataset) rate(tracemill_generate_drawn_rollouts_total[5m]) > 0
          unless on (dataset_namespace, dataset) tracemill_dataset_stalled
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.dataset }} has drawn nothing for an hour."
          description: "Run `kubectl -n {{ $labels.dataset_namespace }} describe tracedataset {{ $labels.dataset }}`."

      # One rule alone drops more than gates.minKeptShare allows, or else more than half.
      - alert: TracemillHighDropRate
        expr: |
          (
            sum by (dataset_namespace, dataset, rule)
              (increase(tracemill_generate_judged_rollouts_total{status="dropped"}[10m]))
            / on (dataset_namespace, dataset) group_left ()
            (sum by (dataset_namespace, dataset) (increase(tracemill_generate_judged_rollouts_total[10m])) >= 100)
          )
          > on (dataset_namespace, dataset) group_left ()
          (
            1 - max by (dataset_namespace, dataset) (tracemill_dataset_min_kept_ratio)
            or 0.5 * group by (dataset_namespace, dataset) (tracemill_generate_concurrency)
          )
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "The rule {{ $labels.rule }} drops {{ $value | humanizePercentage }} of {{ $labels.dataset }}."
          description: "Check the prompt, the sampling and the rule. If this is expected, lower gates.minKeptShare."

      - alert: TracemillHighFailureRate
        expr: |
          (
            sum by (dataset_namespace, dataset)
              (increase(tracemill_generate_judged_rollouts_total{status="failed"}[10m]))
            /
            (sum by (dataset_namespace, dataset) (increase(tracemill_generate_judged_rollouts_total[10m])) >= 100)
          )
          > max by (dataset_namespace, dataset) (tracemill_dataset_max_failed_ratio)
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the rollouts of {{ $labels.dataset }} fail."
          description: "That is over gates.maxFailedShare, so nothing will be published. Are the prompts too long?"

      # With the 5 minutes of the rates, this comes before the default vllm.startupSeconds ends the pod.
      - alert: TracemillAcceleratorIdle
        expr: |
          max by (dataset_namespace, dataset, teacher, namespace, pod) (tracemill_generate_accelerator_chips) > 0
          unless on (namespace, pod) rate(vllm:generation_tokens_total[5m]) > 0
          unless on (namespace, pod) rate(tracemill_generate_completion_tokens_total[5m]) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} holds {{ $value }} chips and has made no token for 20 minutes."
          description: "Run `kubectl -n {{ $labels.namespace }} logs {{ $labels.pod }} -c vllm`."

      - alert: TracemillOperatorDown
        expr: absent(tracemill_operator_failed_passes_total)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The tracemill operator is not being scraped.
          description: Jobs that are running go on, but no next stage starts while it is down.
