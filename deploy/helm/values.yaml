image: rowbank:0.3.0  # Replace with the name under which you pushed it.
imagePullSecrets: []

# Changing it moves no rows. Raise it before `rowbank reshard`, and lower it afterwards.
shards: 2

hotMemory: 4Gi  # On the GPU, if there is one.
warmMemory: "0"  # A tier in host memory below the GPU's.
durability: log
env: {}  # Other flags, as variables: {ROWBANK_THREADS: 4}.

gpu:
  enabled: false  # One for each server, standbys included.
  resource: nvidia.com/gpu

resources:
  requests: {cpu: "2", memory: 8Gi}
  limits: {memory: 8Gi}  # Twice the tier that is in host memory.

# Of each server. Kubernetes does not let an upgrade change these.
storage:
  size: 100Gi
  className: ""  # By default, the cluster's.

tokens:
  secret: rowbank  # It may be "" only with tls.requireClientCertificates.
  key: token  # Of the read-write token.
  readKey: ""  # Of a read-only token, if the Secret has one.

tls:
  # Turns TLS on. It holds tls.crt and tls.key, for the name *.RELEASE.NAMESPACE.svc.
  secret: ""
  caKey: ca.crt  # The authority's certificate in that Secret, or "" for a public authority.
  serverName: ""  # The name in the certificate, if it is another.
  # The servers then show each other their own certificate, which must allow a client's use too.
  requireClientCertificates: false

standbys:
  enabled: false  # Needs etcd.endpoints, and Kubernetes 1.31.
  topologyKey: kubernetes.io/hostname  # A pair's two servers never share a value of this label.

# The chart installs no etcd. Shard N has the key /rowbank/pairs/NAMESPACE.RELEASE-N there.
etcd:
  endpoints: []  # Each is HOST:PORT.
  tlsSecret: ""  # Turns TLS on. It holds ca.crt.
  # Whether that Secret also holds tls.crt and tls.key, to show to etcd. An etcd that has both users
  # and --client-cert-auth refuses a certificate with a common name.
  clientCertificate: false
  user: ""
  passwordSecret: ""  # It holds that user's password, under the key `password`.

# A drain then takes one server of a pair at a time or, without standbys, one shard at a time.
disruptionBudget: true

# RollingUpdate restarts both servers of a pair at once, as a new release needs. With OnDelete you
# delete the pods yourself, and a change of settings can go through one server of a pair at a time.
updateStrategy: RollingUpdate

nodeSelector: {}
tolerations: []
