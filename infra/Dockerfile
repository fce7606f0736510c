# From the repository's root:
#   docker build -f infra/Dockerfile -t swe-events .
#   docker build -f infra/Dockerfile -t swe-events-sglang --target sglang .

FROM python:3.11-slim-bookworm AS builder
RUN pip install --no-cache-dir uv==0.13.15
ENV UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1 UV_PROJECT_ENVIRONMENT=/opt/venv UV_PYTHON_DOWNLOADS=never
WORKDIR /source

FROM builder AS services-packages
# The dependencies first, so that a change of code does not download them again.
COPY pyproject.toml uv.lock ./
RUN uv sync --locked --no-dev --no-install-project
COPY . .
RUN uv sync --locked --no-dev --no-editable

FROM builder AS wheel
COPY . .
RUN uv build --wheel --out-dir /dist

# SGLang's own image, which has its kernels and their compilers, with our plugin and a user other than root.
FROM lmsysorg/sglang:v1.0.1 AS sglang
COPY --from=wheel /dist /dist
# It has all that the plugin imports, and our other dependencies could move its pins.
RUN python3 -m pip install --no-cache-dir --no-deps /dist/*.whl
RUN useradd --uid 10001 --user-group --create-home swe-events
ENV HOME=/home/swe-events
WORKDIR /home/swe-events
USER 10001:10001

# Torch's wheels bring their own CUDA libraries, so this needs no CUDA base.
FROM python:3.11-slim-bookworm AS services
# git and bubblewrap are for repository tasks, and curl is for health checks.
RUN apt-get update && apt-get install -y --no-install-recommends bubblewrap curl git tini \
    && rm -rf /var/lib/apt/lists/*
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --no-create-home swe-events \
    && install -d -o swe-events -g swe-events /home/swe-events /staging
ENV PATH=/opt/venv/bin:$PATH HOME=/home/swe-events HF_HUB_DISABLE_PROGRESS_BARS=1
# GKE mounts the GPU driver here, and leaves it to the image to look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
WORKDIR /home/swe-events
# tini passes SIGTERM on, and reaps what sandboxes leave.
ENTRYPOINT ["tini", "--"]
CMD ["swe-events", "--help"]
COPY --from=services-packages /opt/venv /opt/venv
USER 10001:10001
