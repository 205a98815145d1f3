FROM python:3.13-slim
RUN pip install --no-cache-dir grpcio
COPY *.py /zoo/
ENV PYTHONUNBUFFERED=1
