# Short answers to instruction prompts, from one spot TPU host. Change my-bucket and my-org.
apiVersion: tracemill.dev/v1alpha1
kind: TraceDataset
metadata:
  name: mephisto-if
spec:
  storage: {uri: gs://my-bucket/runs/mephisto-if}
  sources:
    - {uri: hf://datasets/openbmb/UltraData-SFT-2605, config: IF, split: no_think}
  id: uid
  prompt:
    system: Give a correct, clear and brief answer.
    messages: messages # a final assistant turn is left out
  teachers:
    - name: qwen
      model: Qwen/Qwen3.5-4B
      thinking: false
      sampling:
        temperature: 0.7
        topP: 0.8
        topK: 20
        presencePenalty: 1.5
        maxTokens: 16384
        ifUnsupported: omit # a TPU applies no presence penalty, which the card will state
      vllm: {accelerator: v6e-8, dtype: bfloat16, maxModelLen: 32768, spot: true}
  filters:
    - {name: chinese, script: {name: cjk, maxShare: 0.05}, in: [prompt, response]}
    - {name: truncated, finished: {}}
    - {name: degenerate, compression: {maxRatio: 6, cutEarly: true}}
    - {name: switch-echoed, pattern: {forbid: '/(no_)?think\b'}}
    - {name: five-gram, repetition: {size: 5, maxRatio: 0.3}, observe: true}
  gates: {minKeptShare: 0.8}
  publish:
    uri: hf://datasets/my-org/mephisto-if
    token: {secret: hub, key: HF_TOKEN}
    layout: messages
    format: jsonl
    shuffleSeed: 0
    card: {license: apache-2.0, language: [en]}
