# From the repository's root:
#   docker build -f infra/Dockerfile --target slim -t tokentape .
#   docker build -f infra/Dockerfile --target cuda -t tokentape-cuda .
ARG PYTHON=3.12

FROM python:${PYTHON}-slim AS wheel
WORKDIR /source
COPY . .
RUN pip wheel --no-deps --wheel-dir /wheel .

FROM python:${PYTHON}-slim AS base
RUN useradd --uid 10001 --create-home tokentape && install -d -o tokentape /data
ENV TOKENTAPE_DATA=/data HF_HOME=/data/models TOKENTAPE_LOG_FORMAT=json PIP_NO_CACHE_DIR=1
WORKDIR /data
ENTRYPOINT ["tokentape"]

# The worker with torch. Its wheels carry the CUDA libraries; the container runtime adds the driver.
FROM base AS cuda
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install "$(echo /wheel/*.whl)[worker]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
CMD ["worker"]

# The edge, the processor, and a worker that drives an upstream engine.
FROM base AS slim
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install "$(echo /wheel/*.whl)[upstream]"
USER 10001
EXPOSE 8000
CMD ["edge"]
