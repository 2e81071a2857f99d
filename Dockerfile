# syntax=docker/dockerfile:1
# docker build -t gramserve .                     for NVIDIA GPUs
# docker build -t gramserve:cpu --target cpu .
# torch's wheels include the CUDA libraries, so both images start from a plain Python image.

FROM python:3.14-slim-trixie AS base
ENV PATH=/opt/gramserve/bin:$PATH \
    PIP_NO_CACHE_DIR=1 \
    PIP_DISABLE_PIP_VERSION_CHECK=1 \
    HF_HOME=/models \
    NUMBA_CACHE_DIR=/cache/numba \
    TRITON_CACHE_DIR=/cache/triton \
    GRAMSERVE_HOST=0.0.0.0 \
    GRAMSERVE_PORT=8000
# numba's OpenMP threading layer links to the system's libgomp. Both images run numba's CPU kernels.
RUN apt-get update \
    && apt-get install -y --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/*
RUN python -m venv /opt/gramserve \
    && useradd --create-home --uid 1000 gramserve \
    && install -d -o gramserve -g gramserve /models /cache
EXPOSE 8000
# The first start downloads the model.
HEALTHCHECK --interval=15s --timeout=10s --start-period=30m CMD ["python", "-c", "import os, sys, http.client as h; c = h.HTTPConnection('127.0.0.1', int(os.environ['GRAMSERVE_PORT'])); c.request('GET', '/health'); sys.exit(c.getresponse().status != 200)"]
ENTRYPOINT ["gramserve"]
CMD ["serve"]

FROM base AS cpu
ARG TORCH=torch
RUN pip install --index-url https://download.pytorch.org/whl/cpu "$TORCH"
RUN --mount=type=bind,target=/source pip install /source
USER 1000:1000
RUN --mount=type=bind,target=/source python /source/docker/warm_caches.py
VOLUME ["/models", "/cache"]

FROM base AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Triton compiles a launcher in C for each kernel, at run time.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
ARG TORCH=torch
RUN pip install "$TORCH"
RUN --mount=type=bind,target=/source pip install /source
USER 1000:1000
RUN --mount=type=bind,target=/source python /source/docker/warm_caches.py
VOLUME ["/models", "/cache"]
