"""Requests to the Hugging Face Hub: the token they carry, retries with back-off, and the cause of a failure.

huggingface_hub retries only parts of a file's download. It gives up at once on a 5xx for the file's body, and on any
failure of a listing, a header or a new repository, so every call goes through `request`.

No message quotes a server or an exception, because either may repeat the request, token included.
"""

import errno
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from time import sleep
from typing import Any, Literal, TypeVar
from warnings import catch_warnings

from huggingface_hub import constants, errors
from huggingface_hub.utils import get_token_to_send, parse_ratelimit_headers

from nbkit import runtime
from nbkit.errors import Error
from nbkit.events import tracked
from nbkit.interrupts import stop_if_asked

T = TypeVar("T")
# False tells huggingface_hub to send none, where None would have it look for one.
Token = str | Literal[False]

# Seconds before each retry.
WAITS = (1, 2, 4, 8, 16, 32)
# The Hub's rate limits last five minutes.
LONGEST_WAIT = 330
TOKENS_PAGE = "https://huggingface.co/settings/tokens"

# Maps a token that was refused to the notebook's secret that worked in its place.
_secrets: dict[str | None, str] = {}


class HubError(Error):
    """The Hub could not be reached, or refused with this HTTP status."""

    def __init__(self, cause: str, remedy: str, status: int | None = None, retry_after: int = 0) -> None:
        super().__init__(f"{cause}. {remedy}")
        self.cause, self.remedy, self.status, self.retry_after = cause, remedy, status, retry_after


@dataclass(frozen=True)
class _Fault:
    cause: str
    remedy: str
    is_temporary: bool = False
    retry_after: int = 0


def request(
    repo: str, call: Callable[[Token], T], is_cached: bool = False, received: Callable[[], int] = lambda: 0
) -> T:
    """Calls with a token, and retries. A failure with a known cause becomes a HubError, and any other is left as it is.

    `repo` is "owner/name" or "datasets/owner/name". If the cache can serve instead, there is only one short wait.
    The back-off starts again whenever `received` has grown, so a long download survives any number of cuts.
    """
    waits, longest_wait = (WAITS[:1], WAITS[0]) if is_cached else (WAITS, LONGEST_WAIT)
    retries = most_received = 0
    while True:
        try:
            return _with_token(call)
        except Exception as error:
            if (fault := _diagnose(error, repo)) is None:
                raise
            failure = HubError(fault.cause, fault.remedy, status_of(error), fault.retry_after)
        if received() > most_received:
            retries, most_received = 0, received()
        if not fault.is_temporary or retries == len(waits) or fault.retry_after > longest_wait:
            raise failure
        wait_to_retry(fault.cause, retries, waits, fault.retry_after)
        retries += 1


def wait_to_retry(cause: str, retries: int, waits: Sequence[int], retry_after: int) -> None:
    """`retries` have been made so far."""
    seconds = max(waits[retries], retry_after)
    # `load_pipeline` and a log file show no bars.
    logging.getLogger("nbkit").warning("%s. Retry %d of %d in %d s.", cause, retries + 1, len(waits), seconds)
    for _ in tracked("Waiting to retry", range(seconds)):
        stop_if_asked()
        sleep(1)


def request_once(repo: str, call: Callable[[Token], T]) -> T:
    """For a background thread, which cannot ask a notebook for a secret. It has the token that `request` found."""
    try:
        own = get_token_to_send(None)
        return call(_secrets.get(own, own) or False)
    except Exception as error:
        if (fault := _diagnose(error, repo)) is None:
            raise
        raise HubError(fault.cause, fault.remedy, status_of(error), fault.retry_after) from None


def status_of(error: BaseException) -> int | None:
    return getattr(_response_of(error), "status_code", None)


def _with_token(call: Callable[[Token], T]) -> T:
    """huggingface_hub asks Colab for the secret once in a kernel, and Kaggle never, so ask after each refusal.

    That sees a secret added or corrected since. Asking for every file would need an open browser.
    """
    with catch_warnings(action="ignore"):  # If the secret is not granted, huggingface_hub advises a restart.
        own = get_token_to_send(None)
    token = _secrets.get(own, own)
    try:
        return call(token or False)
    except Exception as error:
        secret = runtime.read_secret("HF_TOKEN") if _another_token_may_help(error, token) else None
        if not secret or secret == token:
            raise
    result = call(secret)
    _secrets[own] = secret
    return result


def _another_token_may_help(error: Exception, token: str | None) -> bool:
    if isinstance(error, errors.RepositoryNotFoundError | errors.LocalTokenNotFoundError) or _is_malformed(error):
        return True
    return status_of(error) in (401, 403) or (status_of(error) == 429 and not token)


def _is_malformed(error: Exception) -> bool:
    """Whether the token cannot be put in a header, as when it was copied with an ellipsis."""
    return isinstance(error, UnicodeEncodeError) and error.object.startswith("Bearer ")


def _diagnose(error: Exception, repo: str) -> _Fault | None:
    if (response := _response_of(error)) is not None:
        return _diagnose_outage(response, repo) or _diagnose_refusal(response, error, repo)
    if _is_malformed(error):
        return _Fault("Your Hugging Face token has characters that no token has", _replace_the_token())
    codes = {getattr(link, "errno", None) for link in _causes(error)}
    # `datasets` checks for room before it starts, and says so only in words.
    if codes & {errno.ENOSPC, errno.EDQUOT} or str(error).startswith("Not enough disk space"):
        remedy = f"Delete other models in {constants.HF_HOME}, or set HF_HOME to a larger disk, and run this again."
        return _Fault(f"The disk is too full for {repo}", remedy)
    # By name, because the HTTP client differs between versions of huggingface_hub.
    kinds = {kind.__name__ for link in _causes(error) for kind in type(link).__mro__}
    if "OfflineModeIsEnabled" in kinds:
        return _Fault(f"HF_HUB_OFFLINE is set, and {repo} needs the network", "Unset it, and run this again.")
    remedy = "Check the connection and any proxy, and run this again."
    if kinds & {"ConnectError", "ConnectTimeout", "ProxyError"}:
        cause = f"Hugging Face cannot be reached for {repo}"
        if runtime.is_kaggle():
            cause += ", which on Kaggle usually means that Internet is off"
            remedy = "Turn it on in Session options, which needs a verified phone number, and press Run all."
        return _Fault(cause, remedy, is_temporary=True)
    if kinds & {"TimeoutException", "TimeoutError"}:
        return _Fault(f"The connection timed out for {repo}", remedy, is_temporary=True)
    is_cut_short = str(error).startswith("Consistency check failed")
    if is_cut_short or kinds & {"NetworkError", "RemoteProtocolError", "ConnectionError"}:
        return _Fault(f"The connection dropped for {repo}", remedy, is_temporary=True)
    return None


def _diagnose_outage(response: Any, repo: str) -> _Fault | None:
    header, limit = response.headers.get("Retry-After", ""), parse_ratelimit_headers(response.headers)
    seconds = int(header) if header.isdecimal() else 0
    if response.status_code == 429:
        if limit and not limit.remaining:
            seconds = limit.reset_in_seconds
        remedy = f"Run this again in {math.ceil(seconds / 60) or 5} min."
        if "authorization" not in response.request.headers:
            remedy += f" For a higher limit, {runtime.how_to_give_a_token()}."
        return _Fault(f"Hugging Face's rate limit was reached for {repo}", remedy, True, seconds)
    if response.status_code >= 500 or response.status_code == 408:
        cause = f"Hugging Face is down or overloaded (HTTP {response.status_code} for {repo})"
        return _Fault(cause, "See https://status.huggingface.co, and run this again later.", True, seconds)
    return None


def _diagnose_refusal(response: Any, error: Exception, repo: str) -> _Fault | None:
    has_token, log_in = "authorization" in response.request.headers, runtime.how_to_give_a_token()
    if response.status_code == 401 and has_token:
        cause = f"Hugging Face refuses your token for {repo}: it is mistyped, expired or revoked"
        return _Fault(cause, _replace_the_token())
    if isinstance(error, errors.GatedRepoError):
        accept = f"Accept its terms at https://huggingface.co/{repo}"
        if not has_token:
            return _Fault(f"{repo} is gated, and no token was found", f"{accept}, then {log_in}.")
        remedy = f"{accept} with that account, wait for approval if it needs any, and run this again."
        return _Fault(f"{repo} is gated, and your token's account has no access to it", remedy)
    if isinstance(error, errors.RepositoryNotFoundError):
        kind = "dataset" if repo.startswith("datasets/") else "model"
        access = "your token must be allowed to read it" if has_token else log_in
        cause = f"{repo.removeprefix('datasets/')} is neither a folder here nor a {kind} that Hugging Face shows you"
        return _Fault(cause, f"Check the spelling. If the {kind} is private, {access}.")
    if isinstance(error, errors.DisabledRepoError):
        return _Fault(f"{repo} has been disabled on Hugging Face", "Choose another.")
    if response.status_code == 403 and has_token:
        remedy = f"At {TOKENS_PAGE}, let it read gated repositories, or make one of the type Read."
        return _Fault(f"Your token is not allowed to read {repo}", remedy)
    return None


def _replace_the_token() -> str:
    return f"Make a new one at {TOKENS_PAGE}, then {runtime.how_to_give_a_token()}."


def _response_of(error: BaseException) -> Any:
    responses = (getattr(link, "response", None) for link in _causes(error))
    return next((response for response in responses if response is not None), None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
