apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "tracemill.name" . }}-operator
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tracemill.labels" . | nindent 4 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "tracemill.name" . }}-operator
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tracemill.labels" . | nindent 4 }}
data:
  settings.json: | {{- include "tracemill.settings" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "tracemill.name" . }}-operator
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tracemill.labels" . | nindent 4 }}
spec:
  # Jobs go on without the operator, so one is enough. Two for a moment do no harm: Jobs' names are fixed,
  # and a status is written only over the version that was read.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "tracemill.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tracemill.labels" . | nindent 8 }}
        {{- with .Values.operator.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations:
        tracemill.dev/settings: {{ include "tracemill.settings" . | sha256sum | quote }}
        {{- if .Values.monitoring.annotations }}
        prometheus.io/scrape: "true"
        prometheus.io/port: "9090"
        {{- end }}
        {{- with .Values.operator.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      serviceAccountName: {{ include "tracemill.name" . }}-operator
      enableServiceLinks: false
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ . | quote }}
        {{- end }}
      {{- end }}
      {{- range $field := list "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- with get $.Values.operator $field }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ include "tracemill.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [python, -m, tracemill_operator, /etc/tracemill/settings.json]
          ports:
            - {name: health, containerPort: 8080}
            - {name: metrics, containerPort: 9090}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 2
            failureThreshold: 90
          readinessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 30
            timeoutSeconds: 10
          resources: {{ toJson .Values.operator.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/tracemill, readOnly: true}
      volumes:
        - name: settings
          configMap: {name: {{ include "tracemill.name" . }}-operator}
