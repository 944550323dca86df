{{- /* Not in the chart's crds/ folder, which Helm never upgrades. */ -}}
{{- if .Values.crds.install }}
{{ .Files.Get "generated/tracedatasets.yaml" }}
{{- end }}
