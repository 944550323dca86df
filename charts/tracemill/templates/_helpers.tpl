{{- define "tracemill.name" -}}
{{- $name := ternary .Release.Name (printf "%s-tracemill" .Release.Name) (contains "tracemill" .Release.Name) -}}
{{- $name | trunc 50 | trimSuffix "-" -}}
{{- end -}}

{{/* For what lies outside the release's namespace, where two releases may share a name. */}}
{{- define "tracemill.globalName" -}}
{{ include "tracemill.name" . }}:{{ .Release.Namespace }}
{{- end -}}

{{- define "tracemill.selector" -}}
app.kubernetes.io/name: tracemill-operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "tracemill.labels" -}}
{{ include "tracemill.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "tracemill.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end -}}

{{/* The watched namespaces, as a JSON list. An empty one means all. */}}
{{- define "tracemill.namespaces" -}}
{{- if and .Values.watch.allNamespaces .Values.watch.namespaces -}}
{{- fail "watch: set namespaces or allNamespaces, not both" -}}
{{- end -}}
{{- ternary list (.Values.watch.namespaces | default (list .Release.Namespace)) .Values.watch.allNamespaces | toJson -}}
{{- end -}}

{{- define "tracemill.settings" -}}
{{- $settings := merge (deepCopy .Values.defaults) .Values.jobs -}}
{{- $_ := set $settings "pod" (merge ($settings.pod | default dict) (dict "imagePullSecrets" .Values.image.pullSecrets)) -}}
{{- $_ = set $settings "image" (include "tracemill.image" .) -}}
{{- $_ = set $settings "imagePullPolicy" .Values.image.pullPolicy -}}
{{- $_ = set $settings "namespaces" (include "tracemill.namespaces" . | fromJsonArray) -}}
{{- $_ = set $settings "scrapeAnnotations" .Values.monitoring.annotations -}}
{{- toPrettyJson $settings -}}
{{- end -}}
