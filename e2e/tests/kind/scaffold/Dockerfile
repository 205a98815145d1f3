# Build this as midplan-scaffold:dev. Install certificates.yaml, and then a folder of config/.
FROM python:3.13-slim
# The import leaves bytecode behind, which the base image lacks and a pod's user could not write.
RUN pip install --no-cache-dir cryptography \
 && python3 -c "import argparse, http.server, json, ssl, traceback, urllib.request, uuid"
COPY *.py /scaffold/
ENV PYTHONUNBUFFERED=1
USER 65532:65532
