apiVersion: tracemill.dev/v1alpha1
kind: TraceDataset
metadata:
  name: demo
spec:
  sources:
  - uri: prompts.jsonl
  prompt:
    system: Be exact.
    user: '{{ question }}'
    images:
    - image
  storage:
    uri: storage
  teachers:
  - name: t
    model: fake
    endpoint:
      url: http://127.0.0.1:1/v1
    rollouts: 2
    seed: 7
    thinking: true
    revision: one
    sampling:
      temperature: 1.0
      topP: 0.95
      maxTokens: 9000
      stop:
      - END
  verify:
    math:
      gold: gold
  filters:
  - name: loops
    compression:
      maxRatio: 6
      cutEarly: true
  - name: weak
    agreement:
      minCorrect: 2
  gates:
    maxFailedShare: 0.5
  publish:
    uri: out
    layout: responses
