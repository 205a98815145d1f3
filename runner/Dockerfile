# From the top of the repository: docker build -f runner/Dockerfile -t midplan-runner:dev .
ARG PYTHON_IMAGE=python:3.13-slim
ARG MIDPLAN_TOFU_VERSION=1.11.5
ARG TOFU_IMAGE=ghcr.io/opentofu/opentofu:${MIDPLAN_TOFU_VERSION}-minimal

FROM ${TOFU_IMAGE} AS tofu

# This stage is the same in both Dockerfiles, so that the two images share its layers.
FROM ${PYTHON_IMAGE} AS base
COPY constraints.txt /etc/midplan/constraints.txt
RUN groupadd --gid 65532 midplan \
 && useradd --uid 65532 --gid 65532 --no-log-init --home-dir /nonexistent midplan \
 && python3 -B -m pip install --no-cache-dir --no-compile -c /etc/midplan/constraints.txt \
    durationpy grpcio grpcio-health-checking grpcio-status protobuf structlog
ENV PYTHONPATH=/app

FROM base
RUN python3 -B -m pip install --no-cache-dir --no-compile -c /etc/midplan/constraints.txt \
    blake3 psutil
# ssh ignores $HOME. It finds the files that are mapped to `home` only if that is the user's home.
RUN usermod --home /midplan/work/home midplan
# tofu needs git only for modules whose source is a git URL.
ARG WITH_GIT=false
RUN case "${WITH_GIT}" in \
      false) ;; \
      true) apt-get update \
         && apt-get install -y --no-install-recommends git openssh-client \
         && rm -rf /var/lib/apt/lists/* ;; \
      *) echo "WITH_GIT must be true or false" >&2; exit 1 ;; \
    esac
COPY --from=tofu /usr/local/bin/tofu /usr/local/bin/tofu
COPY proto/midplan /app/midplan
COPY controller/src/midplan/base /app/midplan/base
COPY runner/src/midplan /app/midplan
# Python cannot cache bytecode on a read-only root. This import compiles the modules that a start
# needs, and it fails the build if a dependency is missing.
RUN python3 -c "import blake3, psutil, midplan.base.logs, midplan.runner.main, midplan.runner.server" \
 && chmod -R a+rX /app
USER 65532:65532
ENTRYPOINT ["python3", "-P", "-m", "midplan.runner"]
