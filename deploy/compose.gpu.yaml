# Gives each shard its own GPU. It needs the NVIDIA Container Toolkit, and driver 580 or later.
#   docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up
x-environment: &environment
  ROWBANK_DEVICE: cuda  # A container sees only its own GPU.
  ROWBANK_HOT_MEMORY: ${ROWBANK_HOT_MEMORY:-8GiB}
  ROWBANK_WARM_MEMORY: ${ROWBANK_WARM_MEMORY:-8GiB}

services:
  shard-0:
    environment: *environment
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${SHARD_0_GPU:-0}"], capabilities: [gpu]}

  shard-1:
    environment: *environment
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${SHARD_1_GPU:-1}"], capabilities: [gpu]}
