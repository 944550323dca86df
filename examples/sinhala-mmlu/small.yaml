# recipe.yaml in small, with nothing to download: a script stands in for every model.
apiVersion: tracemill.dev/v1alpha1
kind: TraceDataset
metadata:
  name: small-open-questions
spec:
  sources:
    - uri: textbooks/{subject}/grade-{grade}.txt
      passages: {words: 16}
  prompt:
    user: |
      Write Sinhala questions with four options each on this grade {{ grade }} text.
      {{ passage }}
    schema:
      type: object
      required: [questions]
      properties:
        questions:
          type: array
          items:
            type: object
            required: [question, choices, answer]
            properties:
              question: {type: string}
              choices: {type: array, items: {type: string}, minItems: 4, maxItems: 4}
              answer: {type: integer, minimum: 1, maximum: 4}
  teachers:
    - name: writer
      model: scripted
      command: {argv: [python3, ./stand_in.py]}
  filters:
    - {name: garbled, script: {name: sinhala, minShare: 0.5}, in: [columns.passage]}
    - {name: malformed, matchesSchema: {}}
  publish: {layout: rows, explode: questions, columns: {origin: textbook}}
---
apiVersion: tracemill.dev/v1alpha1
kind: TraceDataset
metadata:
  name: small-closed-questions
spec:
  sources:
    - uri: guides/{subject}/grade-{grade}.txt
      passages: {words: 16}
  prompt:
    user: |
      Write Sinhala questions with four options each on this grade {{ grade }} text.
      {{ passage }}
    schema:
      type: object
      required: [questions]
      properties:
        questions:
          type: array
          items:
            type: object
            required: [question, choices, answer]
            properties:
              question: {type: string}
              choices: {type: array, items: {type: string}, minItems: 4, maxItems: 4}
              answer: {type: integer, minimum: 1, maximum: 4}
  teachers:
    - name: writer
      model: scripted
      command: {argv: [python3, ./stand_in.py]}
  filters:
    - {name: garbled, script: {name: sinhala, minShare: 0.5}, in: [columns.passage]}
    - {name: malformed, matchesSchema: {}}
  publish: {layout: rows, explode: questions, columns: {origin: guide}}
---
apiVersion: tracemill.dev/v1alpha1
kind: TraceDataset
metadata:
  name: small-checked-questions
spec:
  sources:
    - datasetRef: small-closed-questions
  prompt:
    user: |
      {{ question }}
      {% for choice in choices %}{{ loop.index }}. {{ choice }}
      {% endfor %}End with "Answer: N".
  teachers:
    - name: checker
      model: scripted
      command: {argv: [python3, ./stand_in.py]}
  verify:
    choice: {gold: answer, choices: choices, firstIndex: 1}
  filters:
    - {name: blind-check, correct: {}} # a question stays only if another model finds its key
  publish: {layout: rows}
---
apiVersion: tracemill.dev/v1alpha1
kind: TraceDataset
metadata:
  name: small-traces
spec:
  sources:
    - datasetRef: small-open-questions
    - datasetRef: small-checked-questions
    - uri: dev.jsonl
      where: level == "easy"
      columns: {origin: dev}
      restricted: {citeBy: [file, q_no]} # only these two columns become public
  prompt:
    user: |
      {{ question }}
      {% for choice in choices %}{{ loop.index }}. {{ choice }}
      {% endfor %}Reason in English and end with "Answer: N".
  teachers:
    - name: trusted
      model: scripted
      rollouts: 2
      labels: {source: open}
      seesRestricted: true
      command: {argv: [python3, ./stand_in.py]}
    - name: outsider
      model: scripted-too
      labels: {source: closed}
      limit: 3
      seesRestricted: false
      command: {argv: [python3, ./stand_in.py]}
  verify:
    choice: {gold: answer, choices: choices, firstIndex: 1}
  filters:
    - name: in-test-set
      overlap: {source: {uri: test.jsonl}, columns: [question, choices]}
    - {name: wrong, correct: {}}
    - {name: length, words: {min: 10, max: 900}, in: [answer]}
    - {name: leaks, pattern: {forbid: '(?i)\bpassage\b|answer key|https?://'}}
  publish:
    uri: out/public
    restrictedUri: out/restricted # has the restricted rows too
    layout: rows
    format: jsonl
    select: [subject, grade, question, choices, answer]
    columns:
      id: "{{ origin }}:{{ id }}#{{ teacher.name }}{{ rollout }}"
      source: "{{ teacher.labels.source }}"
      reasoning_en: "{{ reply.answer }}"
