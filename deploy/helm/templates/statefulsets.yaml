{{- include "rowbank.check" . }}
{{- $paired := .Values.standbys.enabled }}
{{- $secrets := dict "tokens" .Values.tokens.secret "tls" .Values.tls.secret }}
{{- if $paired }}
  {{- $_ := set $secrets "etcd-tls" .Values.etcd.tlsSecret }}
  {{- $_ = set $secrets "etcd-user" .Values.etcd.passwordSecret }}
{{- end }}
{{- $resources := deepCopy (.Values.resources | default dict) }}
{{- if .Values.gpu.enabled }}
  {{- $resources = merge $resources (dict "limits" (dict .Values.gpu.resource 1)) }}
{{- end }}
{{- range $side := ternary (list "a" "b") (list "a") $paired }}
{{- $own := dict "root" $ "side" $side "other" (ternary "b" "a" (eq $side "a")) }}
{{- $variables := include "rowbank.variables" $own | fromYaml }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "rowbank.set" $own }}
  labels:
    {{- include "rowbank.labels" $ | nindent 4 }}
spec:
  serviceName: {{ $.Release.Name }}
  replicas: {{ int $.Values.shards }}
  podManagementPolicy: Parallel  # No shard waits for another, and a pair needs both to begin.
  updateStrategy: {type: {{ $.Values.updateStrategy }}}
  selector:
    matchLabels:
      {{- include "rowbank.labels" $ | nindent 6 }}
      app.kubernetes.io/component: side-{{ $side }}
  template:
    metadata:
      labels:
        {{- include "rowbank.labels" $ | nindent 8 }}
        app.kubernetes.io/component: side-{{ $side }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9400"
    spec:
      terminationGracePeriodSeconds: 300  # A stopping shard writes its memory tiers to disk.
      automountServiceAccountToken: false
      enableServiceLinks: false  # They would add variables that start with ROWBANK_.
      {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      {{- if $paired }}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: {{ $.Values.standbys.topologyKey }}
              labelSelector:
                matchLabels:
                  {{- include "rowbank.labels" $ | nindent 18 }}
                  app.kubernetes.io/component: side-{{ $own.other }}
              matchLabelKeys: [apps.kubernetes.io/pod-index]  # Only its own peer.
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: shard
          image: {{ quote $.Values.image }}
          command: [rowbank-server]
          env:
            - name: ROWBANK_HOST_LABEL
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            {{- if $paired }}
            - name: SHARD
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
            {{- end }}
            {{- range $name, $value := mergeOverwrite $variables ($.Values.env | default dict) }}
            - {name: {{ $name }}, value: {{ include "rowbank.text" $value }}}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 7400}
            - {name: streams, containerPort: 7500}
            - {name: health, containerPort: 7410}
            - {name: metrics, containerPort: 9400}
          # The health port never has TLS, which Kubernetes' gRPC probes cannot speak.
          {{- /* A paired server is not SERVING while it catches up, or waits for its peer or for
          etcd. A restart would only set it back, so it is alive for as long as it listens. */}}
          {{- $alive := ternary "tcpSocket" "grpc" $paired }}
          startupProbe:  # Allows an hour for compiling kernels and replaying the log.
            {{ $alive }}: {port: 7410}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 1800
          readinessProbe:
            grpc: {port: 7410}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:  # Allows two minutes, since a paired server may run its command anew.
            {{ $alive }}: {port: 7410}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 12
          resources: {{ toJson $resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/rowbank}
            - {name: tmp, mountPath: /tmp}
            {{- range $name, $secret := $secrets }}
            {{- if $secret }}
            - {name: {{ $name }}, mountPath: /etc/rowbank/{{ $name }}, readOnly: true}
            {{- end }}
            {{- end }}
      volumes:
        - name: tmp
          emptyDir: {}
        {{- range $name, $secret := $secrets }}
        {{- if $secret }}
        - name: {{ $name }}
          secret: {secretName: {{ quote $secret }}}
        {{- end }}
        {{- end }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $.Values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote $.Values.storage.size }}}
{{- end }}
