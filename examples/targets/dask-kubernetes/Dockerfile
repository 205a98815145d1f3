# The released wheel, started as its own image starts it. The jobs' pods use this image too.
FROM python:3.13-slim
RUN pip install --no-cache-dir dask-kubernetes==2026.3.0
# kopf asks for the user's name, and the chart runs it as a user that this image does not list.
ENV USER=dask
USER 1000
ENTRYPOINT ["kopf", "run", "-m", "dask_kubernetes.operator.controller"]
