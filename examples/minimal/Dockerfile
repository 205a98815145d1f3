# From the top of the repository:
#   docker build -f examples/minimal/Dockerfile -t midplan-minimal:dev .
FROM python:3.13-slim
COPY constraints.txt /tmp/
RUN python3 -m pip install --no-cache-dir -c /tmp/constraints.txt \
    aiohttp durationpy grpcio grpcio-health-checking kubernetes prometheus-client pydantic structlog
COPY controller/src/midplan /app/midplan
COPY examples/minimal/*.py /app/
WORKDIR /app
# The build fails here if a dependency is missing.
RUN python3 -c "import controller, worker" && chmod -R a+rX /app
USER 65532:65532
ENTRYPOINT ["python3"]
