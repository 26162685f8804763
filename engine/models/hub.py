"""Finds a model's folder, and downloads it if it is named by its hub name."""

import os
from pathlib import Path

from huggingface_hub import errors, snapshot_download

from common.errors import StartupError

DOWNLOAD_PATTERNS = [
    "*.json",
    "model*.safetensors",
    "adapter_model.safetensors",
    "*.jinja",
    "tokenizer.model",
    "merges.txt",
]


def locate(model: str, revision: str | None = None, flag: str = "--model") -> Path:
    """Honours HF_TOKEN, HF_HOME and HF_HUB_OFFLINE, and uses the cache if the hub is down."""
    folder = Path(os.path.expanduser(model))
    if model and os.path.isdir(folder):
        return folder
    try:
        return Path(
            snapshot_download(
                model, revision=revision, allow_patterns=DOWNLOAD_PATTERNS, ignore_patterns=["*/*"]
            )
        )
    except errors.HFValidationError:
        cause = "it is neither a folder nor a hub name"
    except errors.GatedRepoError:
        cause = "it is gated: accept its terms on the hub, and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        cause = f"it has no revision {revision!r}"
    except errors.RepositoryNotFoundError:
        cause = "no folder or hub model has that name (for a private model, set HF_TOKEN)"
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        cause = f"it is not a folder, is not cached, and could not be downloaded: {first_line}"
    raise StartupError(f"cannot load {flag} {model!r}: {cause}")
