# recipe.yaml in small, on a CPU. It needs the `local` extra, and the network only to fetch the model once.
apiVersion: tracemill.dev/v1alpha1
kind: TraceDataset
metadata:
  name: mmk12-verified-small
spec:
  sources:
    - uri: problems.csv
  resplit: {testSize: 1, seed: 1337}
  prompt:
    user: "{{ question }} Give only the number."
    images: [image]
  teachers:
    - name: smol
      model: HuggingFaceTB/SmolVLM-256M-Instruct
      rollouts: 3
      sampling: {temperature: 0.3, maxTokens: 12}
      seed: 1
      local: {}
  verify:
    math: {gold: answer}
  filters:
    - {name: weak-agreement, agreement: {minCorrect: 2}}
    - {name: wrong, correct: {}}
    - {name: unfinished-thinking, reasoningClosed: {}}
    - {name: too-long, tokens: {max: 1024}, in: [prompt, response]}
    - {name: repetitive, repetition: {size: 4, maxRatio: 0.3}}
  publish:
    uri: out
    layout: responses
