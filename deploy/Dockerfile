# Build from the repository's root: docker build -f deploy/Dockerfile -t rowbank:0.3.0 .
# The base is any Debian or Ubuntu image whose python3 has venv and its C headers.
ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS build
# PyPI's torch brings CUDA and Triton, several GB. An index of CPU builds makes a far smaller image.
# The pinned torch has CUDA 13, which needs driver 580 or later and has dropped the V100 and P100.
ARG TORCH_INDEX_URL=""
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/src/requirements/pins.txt
WORKDIR /src
COPY requirements/ requirements/
# torch has a layer to itself, which a change to the source leaves cached.
# hadolint ignore=DL3013
RUN python3 -m venv /opt/rowbank \
    && /opt/rowbank/bin/pip install ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} torch
COPY . .
RUN /opt/rowbank/bin/pip install ".[standby]"

FROM ${BASE_IMAGE}
# Triton builds its kernel launchers with the C compiler when a shard runs.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 rowbank \
    && useradd --no-log-init --uid 10001 --gid 10001 --home-dir /var/lib/rowbank rowbank \
    && install -d -o rowbank -g rowbank /var/lib/rowbank
COPY --from=build /opt/rowbank /opt/rowbank
# Compiled kernels share the volume with the rows, so that only the first start waits for them.
# GKE mounts the GPU driver's libraries at /usr/local/nvidia, and leaves the image to find them.
ENV PATH=/opt/rowbank/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    HOME=/var/lib/rowbank \
    XDG_CACHE_HOME=/var/lib/rowbank/cache \
    TRITON_CACHE_DIR=/var/lib/rowbank/cache/triton \
    ROWBANK_DATA_DIR=/var/lib/rowbank/data \
    ROWBANK_LISTEN=0.0.0.0:7400 \
    ROWBANK_HEALTH=0.0.0.0:7410
USER 10001:10001
WORKDIR /var/lib/rowbank
VOLUME /var/lib/rowbank
EXPOSE 7400
HEALTHCHECK --interval=10s --timeout=10s --start-period=30m \
    CMD ["python", "-m", "rowbank_server.probe"]
CMD ["rowbank-server"]
