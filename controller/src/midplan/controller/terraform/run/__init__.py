"""The run: start a runner pod, connect to it, and call Upload, Init, Plan and Apply."""
