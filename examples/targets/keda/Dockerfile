FROM python:3.13-slim
RUN pip install --no-cache-dir grpcio
COPY scaler.py /
ENTRYPOINT ["python3", "/scaler.py"]
