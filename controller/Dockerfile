# From the top of the repository: docker build -f controller/Dockerfile -t midplan-controller:dev .
ARG PYTHON_IMAGE=python:3.13-slim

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
    aiohttp cryptography kubernetes prometheus-client pydantic pydantic-settings pyyaml
COPY proto/midplan /app/midplan
COPY controller/src/midplan /app/midplan
# Python cannot cache bytecode on a read-only root. This import compiles the modules that a start
# needs, and it fails the build if a dependency is missing.
RUN python3 -c "import midplan.controller.main" \
 && chmod -R a+rX /app
# The Kubernetes client unpacks a kubeconfig's certificates into files, and /tmp is read-only.
ENV TMPDIR=/dev/shm
USER 65532:65532
ENTRYPOINT ["python3", "-P", "-m", "midplan.controller"]
