apiVersion: v2
name: rowbank
description: Shards of rowbank, a remote embedding parameter service, with or without standbys
version: 0.1.0  # Of the chart. The image's is in values.yaml.
kubeVersion: ">=1.27.0-0"
