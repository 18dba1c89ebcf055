"""JSON files with a format name and a version, which later package versions must still read."""

import json
import os
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from ...core.errors import SettingsError

_MAX_FILE_BYTES = 1 << 28


class VersionedFile(BaseModel):
    """Subclasses give both fields a default. A new optional field needs no version bump."""

    format: str
    version: int

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a file of this or an earlier version. Any failure raises `SettingsError`."""
        format_name = cls.model_fields["format"].default
        max_version = cls.model_fields["version"].default
        try:
            with path.expanduser().open("rb") as file:
                document = json.loads(file.read(_MAX_FILE_BYTES))
        except OSError as error:
            raise SettingsError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise SettingsError(f"{path} is not JSON: {error}") from None
        if not isinstance(document, dict) or document.get("format") != format_name:
            raise SettingsError(f"{path} is not a {format_name} file")
        if document.get("version") not in range(1, max_version + 1):
            raise SettingsError(
                f"{path} has version {document.get('version')!r:.20} of {format_name}, but this "
                f"kvbaton reads up to version {max_version}; use the kvbaton that wrote it"
            )
        try:
            return cls.model_validate(cls._migrate_document(document))
        except ValidationError as error:
            detail = error.errors(include_input=False, include_url=False)[0]
            field = ".".join(map(str, detail["loc"]))
            raise SettingsError(f"{path} is invalid: {field}: {detail['msg']}") from None

    def write(self, path: Path) -> None:
        write_atomically(path, f"{self.model_dump_json(indent=1)}\n".encode())

    @classmethod
    def _migrate_document(cls, document: dict[str, Any]) -> dict[str, Any]:
        """Convert `document` from any supported version to the current one."""
        return document


def write_atomically(path: Path, content: bytes) -> None:
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.write_bytes(content)
        temporary_path.replace(path)
    except OSError as error:
        raise SettingsError(f"cannot write {path}: {error.strerror}") from None
