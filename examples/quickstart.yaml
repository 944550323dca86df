apiVersion: tracemill.dev/v1alpha1
kind: TraceDataset
metadata:
  name: quickstart
spec:
  sources:
    - uri: quickstart.csv
  prompt:
    system: Answer in one or two sentences.
    user: "{{ prompt }}"
  teachers:
    - name: smol
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      sampling: {temperature: 0.7, maxTokens: 96}
      seed: 1
      local: {} # on a cluster: vllm: {accelerator: v6e-8, spot: true}
  filters:
    - {name: chinese, script: {name: cjk, maxShare: 0.05}, in: [prompt, response]}
    - {name: repeated, duplicate: {}}
    - {name: truncated, finished: {}}
    - {name: too-short, words: {min: 8}}
  publish: {uri: out, layout: messages}
