# One image for Ray's head, its workers and `shoal serve`. From the checkout's root:
#     docker build -f deploy/Dockerfile -t shoal .
# torch's wheel brings CUDA's libraries, so the host needs only NVIDIA's driver and container toolkit.
FROM python:3.11-slim-bookworm

# gcc builds Shoal's CPU kernels at install time, and Triton's launchers at run time. KubeRay's probes call wget.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev tini wget \
    && rm -rf /var/lib/apt/lists/*

# The large layer comes first, so that a change to Shoal does not send it to every node again.
ARG TORCH_VERSION=2.13.0
ARG RAY_VERSION=2.61.0
RUN pip install --no-cache-dir "torch==${TORCH_VERSION}" "ray[default]==${RAY_VERSION}"

# An install whose kernels failed to build still succeeds, on slow reference ops. An image must not.
COPY . /src
RUN pip install --no-cache-dir "/src[cluster,otel,s3]" \
    && python -c "import pathlib, shoal; assert any(pathlib.Path(shoal.__file__).parent.glob('kernels/cpu/*.so'))" \
    && rm -rf /src \
    && useradd --create-home --uid 1000 --user-group shoal \
    && install -d -o shoal -g shoal /home/shoal/.cache

USER 1000:1000
WORKDIR /home/shoal
# GKE mounts the driver at /usr/local/nvidia, and does not tell the dynamic loader. Ray, torch and Triton look there.
# Without RAY_worker_niceness, Ray's actors yield the CPU to every other program.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib \
    PATH=${PATH}:/usr/local/nvidia/bin \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_worker_niceness=0
EXPOSE 8000 50051
ENTRYPOINT ["tini", "--"]
CMD ["shoal", "--help"]
