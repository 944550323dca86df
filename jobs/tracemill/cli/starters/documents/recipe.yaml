# yaml-language-server: $schema=tracemill.schema.json
#
# Two datasets: the first writes questions on your documents, and the second answers them blind.
#
#   tracemill run recipe.yaml       build both. Add a document, and only its passages are drawn
apiVersion: tracemill.dev/v1alpha1
kind: TraceDataset
metadata:
  name: questions
spec:
  sources:
    - uri: "notes-{topic}.md" # or PDF or text files. A {name} matches like * and becomes a column
      passages: {words: 20} # gives the columns passage, file and page. 300 words suits real books
  prompt:
    user: |
      {{ passage }}

      Write one short question about this text, and its answer in one word.
    schema: # the reply is held to this JSON Schema, and its fields become columns
      type: object
      required: [question, answer]
      additionalProperties: false
      properties:
        question: {type: string, pattern: '^(What|Which|Where|Who) [A-Za-z ]{10,70}\?$'}
        answer: {type: string, pattern: "^[A-Za-z]{2,20}$"}
  teachers:
    - name: writer
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      rollouts: 3
      sampling: {temperature: 0.5, maxTokens: 80}
      seed: 1
      local: {} # transformers in this process; needs tracemill's `local` extra. Or a hosted model:
      # endpoint: {url: "https://api.openai.com/v1", apiKey: {secret: teachers, key: OPENAI_API_KEY}}
      # prices: {input: 1, output: 8} # for a million tokens; `tracemill plan` then estimates the cost
      # budget: {cost: 5}
  filters:
    - {name: garbled, script: {name: latin, minShare: 0.5}, in: [columns.passage]}
    - {name: malformed, matchesSchema: {}}
  publish: {layout: rows} # with no uri, it stays inside the storage, .tracemill/questions
---
apiVersion: tracemill.dev/v1alpha1
kind: TraceDataset
metadata:
  name: answers
spec:
  sources:
    - datasetRef: questions
  prompt:
    user: "{{ question }}" # neither the passage nor the answer
  teachers:
    - name: reader
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      sampling: {temperature: 0, maxTokens: 64}
      local: {}
  verify:
    exact: {gold: answer} # or `choice` or `math`
  filters:
    - {name: repeated-question, duplicate: {}}
    # This model is too small to pass. With a larger one, remove `observe` to keep only what agrees.
    - {name: blind-check, correct: {}, observe: true}
  publish:
    uri: out # or a bucket, or hf://datasets/OWNER/NAME
    layout: rows
    select: [topic, question, answer]
    columns: {response: "{{ reply.answer }}", verdict: "{{ verdict }}"}
