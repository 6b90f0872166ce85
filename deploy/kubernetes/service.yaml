# Gives each shard a stable name: rowbank-0.rowbank:7400, rowbank-1.rowbank:7400 and so on.
apiVersion: v1
kind: Service
metadata:
  name: rowbank
  labels:
    app.kubernetes.io/name: rowbank
spec:
  clusterIP: None
  # A recovering shard keeps its name, so that trainers reach it as soon as it serves.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: rowbank
  ports:
    - {name: grpc, port: 7400, targetPort: grpc}
    - {name: streams, port: 7500, targetPort: streams}
    - {name: metrics, port: 9400, targetPort: metrics}
