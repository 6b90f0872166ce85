# Needs a Secret named rowbank, whose key `token` holds the read-write token (docs/deployment.md).
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: rowbank
  labels:
    app.kubernetes.io/name: rowbank
spec:
  serviceName: rowbank
  replicas: 2
  podManagementPolicy: Parallel  # Shards know nothing of one another.
  selector:
    matchLabels:
      app.kubernetes.io/name: rowbank
  template:
    metadata:
      labels:
        app.kubernetes.io/name: rowbank
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9400"
    spec:
      terminationGracePeriodSeconds: 300  # A stopping shard writes its memory tiers to disk.
      automountServiceAccountToken: false
      enableServiceLinks: false  # They would add variables that start with ROWBANK_.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: shard
          image: rowbank:0.3.0  # Replace with the name under which you pushed it.
          command: [rowbank-server]
          env:
            - {name: ROWBANK_DEVICE, value: cpu}
            - {name: ROWBANK_HOT_MEMORY, value: 4Gi}
            - {name: ROWBANK_STREAM_PORT, value: "7500"}
            - {name: ROWBANK_METRICS, value: "0.0.0.0:9400"}
            - {name: ROWBANK_LOG_FORMAT, value: json}
            - {name: ROWBANK_TOKEN_FILE, value: /etc/rowbank/token}
            - name: ROWBANK_HOST_LABEL
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          ports:
            - {name: grpc, containerPort: 7400}
            - {name: streams, containerPort: 7500}
            - {name: health, containerPort: 7410}
            - {name: metrics, containerPort: 9400}
          # The health port never has TLS, which Kubernetes' gRPC probes cannot speak.
          startupProbe:  # Allows an hour for compiling kernels and replaying the log.
            grpc: {port: 7410}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 1800
          readinessProbe:
            grpc: {port: 7410}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            grpc: {port: 7410}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 12
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/rowbank}
            - {name: secrets, mountPath: /etc/rowbank, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: secrets
          secret: {secretName: rowbank}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
