# docker build -f docker/Dockerfile --target cpu -t scope-flwr:cpu .
# docker build -f docker/Dockerfile --target cuda -t scope-flwr:cuda .
FROM python:3.11-slim AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1
# Flower and Ray call outside unless told not to.
ENV FLWR_TELEMETRY_ENABLED=0 \
    FLWR_DISABLE_UPDATE_CHECK=1 \
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION=1 \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 \
    HF_HUB_DISABLE_TELEMETRY=1
# Compose runs the image as whoever owns the keys, so /state is open to any user id.
RUN useradd --uid 1000 --create-home scope \
    && echo '{}' > /home/scope/ray_bootstrap_config.yaml \
    && chmod 755 /home/scope \
    && install -d -m 1777 /state
ENV HOME=/home/scope USER=scope XDG_CACHE_HOME=/state/.cache TRITON_HOME=/state
WORKDIR /state
ENTRYPOINT ["scope-flwr"]

FROM base AS cpu
# The usual torch wheel carries CUDA. An index of CPU-only wheels makes the image much smaller.
ARG TORCH_INDEX=""
RUN pip install ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} "torch>=2.11" "torchvision>=0.26"
RUN --mount=target=/source,rw pip install "/source[text]"
USER 1000

FROM base AS cuda
# torch brings its own CUDA libraries, and the NVIDIA runtime the driver. torch.compile needs g++.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
RUN pip install "torch>=2.11" "torchvision>=0.26"
RUN --mount=target=/source,rw pip install "/source[text]"
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
