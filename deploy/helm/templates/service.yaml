# Gives each server a stable name.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels:
    {{- include "rowbank.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # Trainers reach a shard as soon as it serves, and a pair's servers must talk before they are ready.
  publishNotReadyAddresses: true
  selector:
    {{- include "rowbank.labels" . | nindent 4 }}
  ports:
    - {name: grpc, port: 7400, targetPort: grpc}
    - {name: streams, port: 7500, targetPort: streams}
    - {name: metrics, port: 9400, targetPort: metrics}
