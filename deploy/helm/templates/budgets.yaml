{{- if and .Values.disruptionBudget .Values.standbys.enabled }}
{{- range $index := until (int .Values.shards) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-{{ $index }}
  labels:
    {{- include "rowbank.labels" $ | nindent 4 }}
spec:
  # A standby is ready only while it is in sync, so a primary that is alone cannot be evicted.
  # maxUnavailable would count all the pods of both StatefulSets.
  minAvailable: 1
  selector:
    matchExpressions:
      - key: statefulset.kubernetes.io/pod-name
        operator: In
        values:
          {{- range $side := list "a" "b" }}
          - {{ include "rowbank.set" (dict "root" $ "side" $side) }}-{{ $index }}
          {{- end }}
{{- end }}
{{- else if .Values.disruptionBudget }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}
  labels:
    {{- include "rowbank.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "rowbank.labels" . | nindent 6 }}
{{- end }}
