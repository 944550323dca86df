# Reasoning traces for school problems with images. A problem stays if six of its eight rollouts are
# right. Change my-bucket and my-org.
apiVersion: tracemill.dev/v1alpha1
kind: TraceDataset
metadata:
  name: mmk12-verified
spec:
  storage: {uri: gs://my-bucket/runs/mmk12-verified}
  sources:
    - {uri: hf://datasets/FanqingM/MMK12, split: train}
    - {uri: hf://datasets/FanqingM/MMK12, split: test}
  resplit: {testSize: 2000, seed: 1337}
  prompt:
    system: Work through the problem, then put the final answer in \boxed{}.
    user: "{{ question }}"
    images: [image]
  teachers:
    - name: qwen
      model: Qwen/Qwen3.5-9B
      thinking: true
      rollouts: 8
      sampling: {temperature: 1, topP: 0.95, maxTokens: 16384}
      vllm: {accelerator: nvidia-h100-80gb, pods: 4, maxModelLen: 32768}
  verify:
    math: {gold: answer}
  filters:
    - {name: weak-agreement, agreement: {minCorrect: 6}} # a problem stops drawing at its third miss
    - {name: wrong, correct: {}}
    - {name: unfinished-thinking, reasoningClosed: {}}
    - {name: too-long, tokens: {max: 16384}, in: [prompt, response]}
    - {name: repetitive, repetition: {size: 4, maxRatio: 0.3}}
  publish:
    uri: hf://datasets/my-org/mmk12-verified
    token: {secret: hub, key: HF_TOKEN}
    layout: responses
