"""What a node agent is told, as one JSON argument."""

from pathlib import Path

from pydantic import BaseModel


class Settings(BaseModel, frozen=True):
    name: str
    address: str
    spare: bool
    api_server: str
    kubeconfig: Path
    ca: Path
    certificate: Path
    key: Path
    images: Path
    state: Path
    logs: Path
    path: str
