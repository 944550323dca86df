# pip install ./examples/plugin
# tracemill run examples/plugin/estimates.yaml
apiVersion: tracemill.dev/v1alpha1
kind: TraceDataset
metadata:
  name: estimates
spec:
  sources:
    - uri: questions.jsonl
  prompt:
    user: "{{ question }} Estimate it, and put the number in \\boxed{}."
  teachers:
    - name: qwen
      model: Qwen/Qwen3-8B
      endpoint: {url: "http://localhost:8000/v1"}
      thinking: true
      rollouts: 2
      sampling: {temperature: 0.6, maxTokens: 4096}
  verify:
    plugin: {name: estimate, options: {gold: answer, tolerance: 0.02}}
  filters:
    - {name: far-off, correct: {}}
    - {name: hesitant, plugin: {name: hesitation, options: {maxCount: 2}}, in: [reasoning]}
  publish: {uri: out, layout: messages}
