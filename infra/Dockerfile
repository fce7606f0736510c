# From the repository's root:
#   docker build -f infra/Dockerfile -t swe-events .
#   docker build -f infra/Dockerfile -t swe-events-sglang --target sglang .
# Torch's wheels bring their own CUDA libraries, so neither image needs a CUDA base.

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

FROM builder AS sglang-packages
COPY . .
# SGLang pins its own torch and kernels, which the lock and the project's uv settings leave out.
RUN uv venv /opt/venv && uv pip install --no-config --python /opt/venv '.[sglang]'

FROM python:3.11-slim-bookworm AS runtime
# git and bubblewrap are for repository tasks, and curl is for health checks.
RUN apt-get update && apt-get install -y --no-install-recommends bubblewrap curl git tini \
    && rm -rf /var/lib/apt/lists/*
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --no-create-home swe-events \
    && install -d -o swe-events -g swe-events /home/swe-events /staging
ENV PATH=/opt/venv/bin:$PATH HOME=/home/swe-events HF_HUB_DISABLE_PROGRESS_BARS=1
WORKDIR /home/swe-events
# tini passes SIGTERM on, and reaps what sandboxes leave.
ENTRYPOINT ["tini", "--"]
CMD ["swe-events", "--help"]

# SGLang, with our plugin beside it.
FROM runtime AS sglang
# It compiles kernels when it starts.
RUN apt-get update && apt-get install -y --no-install-recommends g++ libibverbs1 libnuma1 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=sglang-packages /opt/venv /opt/venv
USER 10001:10001

FROM runtime AS services
COPY --from=services-packages /opt/venv /opt/venv
USER 10001:10001
