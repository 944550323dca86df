# recipe.yaml in small, with nothing to download: a script stands in for the model.
apiVersion: tracemill.dev/v1alpha1
kind: TraceDataset
metadata:
  name: mephisto-if-small
spec:
  sources:
    - uri: prompts.jsonl
  id: uid
  prompt:
    system: Give a correct, clear and brief answer.
    messages: messages
  teachers:
    - name: stand-in
      model: scripted
      thinking: false
      command: {argv: [python3, ./stand_in.py], concurrency: 4}
  filters:
    - {name: chinese, script: {name: cjk, maxShare: 0.05}, in: [prompt, response]}
    - {name: truncated, finished: {}}
    - {name: degenerate, compression: {maxRatio: 6, cutEarly: true}}
    - {name: switch-echoed, pattern: {forbid: '/(no_)?think\b'}}
    - {name: five-gram, repetition: {size: 5, maxRatio: 0.3}, observe: true}
  publish:
    uri: out
    layout: messages
    format: jsonl
    shuffleSeed: 0
