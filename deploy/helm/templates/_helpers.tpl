{{/* Each side is a StatefulSet, and pod N of each serves shard N. Side a keeps its name, and with
it its volumes, whether there are standbys or not. Either side may be a pair's primary. */}}
{{- define "rowbank.set" -}}
{{ .root.Release.Name }}{{ if eq .side "b" }}-b{{ end }}
{{- end }}

{{- define "rowbank.address" -}}
{{ include "rowbank.set" . }}-{{ .index }}.{{ .root.Release.Name }}.{{ .root.Release.Namespace }}.svc:7400
{{- end }}

{{- define "rowbank.labels" -}}
app.kubernetes.io/name: rowbank
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* A number from a file of values is a float, which would be printed as 4e+09. */}}
{{- define "rowbank.text" -}}
{{ if kindIs "float64" . }}{{ int64 . | quote }}{{ else }}{{ quote . }}{{ end }}
{{- end }}

{{- define "rowbank.check" -}}
{{- $tls := .Values.tls }}
{{- $etcd := .Values.etcd }}
{{- if not (or .Values.tokens.secret $tls.requireClientCertificates) }}
  {{- fail "a shard needs tokens.secret or tls.requireClientCertificates" }}
{{- else if and .Values.tokens.readKey (not .Values.tokens.secret) }}
  {{- fail "tokens.readKey needs tokens.secret" }}
{{- else if and $tls.requireClientCertificates (not (and $tls.secret $tls.caKey)) }}
  {{- fail "tls.requireClientCertificates needs tls.secret and tls.caKey" }}
{{- else if not .Values.standbys.enabled }}
{{- else if not $etcd.endpoints }}
  {{- fail "standbys need etcd.endpoints" }}
{{- else if eq .Values.durability "snapshot" }}
  {{- fail "a standby follows the log, so durability cannot be snapshot" }}
{{- else if and $etcd.clientCertificate (not $etcd.tlsSecret) }}
  {{- fail "etcd.clientCertificate needs etcd.tlsSecret" }}
{{- else if ne (empty $etcd.user) (empty $etcd.passwordSecret) }}
  {{- fail "etcd.user and etcd.passwordSecret go together" }}
{{- else if semverCompare "<1.31.0-0" .Capabilities.KubeVersion.Version }}
  {{- fail "standbys need Kubernetes 1.31, for the rule that keeps a pair's servers apart" }}
{{- end }}
{{- end }}

{{/* The variables of a side's servers, as a map. */}}
{{- define "rowbank.variables" -}}
{{- $values := .root.Values -}}
ROWBANK_DEVICE: {{ ternary "cuda" "cpu" $values.gpu.enabled }}
ROWBANK_HOT_MEMORY: {{ include "rowbank.text" $values.hotMemory }}
ROWBANK_WARM_MEMORY: {{ include "rowbank.text" $values.warmMemory }}
ROWBANK_DURABILITY: {{ $values.durability }}
ROWBANK_STREAM_PORT: "7500"
ROWBANK_METRICS: 0.0.0.0:9400
ROWBANK_LOG_FORMAT: json
{{- with $values.tokens }}
{{- if .secret }}
ROWBANK_TOKEN_FILE: /etc/rowbank/tokens/{{ .key }}
{{- end }}
{{- if .readKey }}
ROWBANK_READ_TOKEN_FILE: /etc/rowbank/tokens/{{ .readKey }}
{{- end }}
{{- end }}
{{- with $values.tls }}
{{- if .secret }}
ROWBANK_TLS_CERT: /etc/rowbank/tls/tls.crt
ROWBANK_TLS_KEY: /etc/rowbank/tls/tls.key
{{- if .caKey }}
ROWBANK_TLS_CA: /etc/rowbank/tls/{{ .caKey }}
{{- end }}
{{- if .serverName }}
ROWBANK_TLS_SERVER_NAME: {{ quote .serverName }}
{{- end }}
{{- if .requireClientCertificates }}
ROWBANK_TLS_CLIENT_CA: /etc/rowbank/tls/{{ .caKey }}
# For the command `rowbank`, when it is run in the pod.
ROWBANK_TLS_CLIENT_CERT: /etc/rowbank/tls/tls.crt
ROWBANK_TLS_CLIENT_KEY: /etc/rowbank/tls/tls.key
{{- end }}
{{- end }}
{{- end }}
{{- if $values.standbys.enabled }}
ROWBANK_PAIR: {{ .root.Release.Namespace }}.{{ .root.Release.Name }}-$(SHARD)
ROWBANK_PEER: {{ include "rowbank.address" (dict "root" .root "side" .other "index" "$(SHARD)") }}
{{- with $values.etcd }}
ROWBANK_ARBITER: {{ print "etcd://" (join "," .endpoints) | quote }}
{{- if .tlsSecret }}
ROWBANK_ARBITER_CA: /etc/rowbank/etcd-tls/ca.crt
{{- end }}
{{- if .clientCertificate }}
ROWBANK_ARBITER_CERT: /etc/rowbank/etcd-tls/tls.crt
ROWBANK_ARBITER_KEY: /etc/rowbank/etcd-tls/tls.key
{{- end }}
{{- if .user }}
ROWBANK_ARBITER_USER: {{ quote .user }}
ROWBANK_ARBITER_PASSWORD_FILE: /etc/rowbank/etcd-user/password
{{- end }}
{{- end }}
{{- end }}
{{- end }}
