# docker build --target report-operator -t report-operator . (and likewise report-worker)
FROM python:3.13-slim AS base
RUN pip install --no-cache-dir grpcio kopf kubernetes
WORKDIR /app
COPY *.py ./

FROM base AS report-operator
ENTRYPOINT ["python", "-m", "kopf", "run", "--standalone"]

FROM base AS report-worker
ENTRYPOINT ["python", "worker.py"]
