"""Opens the `huggingface_hub` client, and converts its exceptions to messages."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from unity_ppo.errors import InputError, UnityPpoError

_LOGIN_HINT = "Run `hf auth login`, or set HF_TOKEN."


def check_repo_id(repo_id: str) -> None:
    """Raise InputError unless `repo_id` has the form OWNER/NAME."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo_id, re.ASCII):
        raise InputError(f"The repository must have the form OWNER/NAME, got {repo_id!r}.")


@contextmanager
def open_hub_client(repo_id: str) -> Iterator[Any]:
    """Yield an `HfApi`. A failed request in the block raises an error that names `repo_id`."""
    # The library reads this on import. It otherwise sends details of the installation.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        from huggingface_hub import HfApi, errors
    except ImportError:
        message = 'This command requires the `hub` extra: install ".[hub]" from the clone.'
        raise InputError(message) from None
    client = HfApi()
    try:
        yield client
    except errors.HFValidationError as error:
        raise InputError(str(error)) from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{repo_id} has no branch, tag or commit of that --revision.") from None
    except errors.RepositoryNotFoundError:
        raise InputError(f"{repo_id} does not exist, or needs a login. {_LOGIN_HINT}") from None
    except errors.HfHubHTTPError as error:
        status_code = error.response.status_code
        hint = f" {_LOGIN_HINT} `push` requires write access." * (status_code in (401, 403))
        reason = error.server_message or error.response.reason_phrase
        message = f"{client.endpoint} answered {status_code} for {repo_id}: {reason.rstrip('.')}."
        raise UnityPpoError(message + hint) from None
    except errors.HTTPError as error:
        raise UnityPpoError(f"Cannot reach {client.endpoint}: {error}") from None
