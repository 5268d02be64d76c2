"""Requests to sites other than the Hub: the token that each may see, retries, and pages that come in a file's place.

No message quotes a server, an exception or a redirect, because any of them may hold a token or a signed address.
"""

import os
import re
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import TypeVar
from urllib.parse import urljoin, urlsplit

import requests

from nbkit import network, runtime
from nbkit.errors import Error

T = TypeVar("T")

CIVITAI = ("civitai.com", "civitai.red", "civitai.green")
DRIVE = ("drive.google.com", "docs.google.com", "drive.usercontent.google.com")
_SECRETS = dict.fromkeys(CIVITAI, "CIVITAI_API_KEY") | dict.fromkeys(("huggingface.co", "hf.co"), "HF_TOKEN")
TIMEOUT_SECONDS, MOST_PAGE_BYTES = 60, 2**20


class TemporaryError(Exception):
    def __init__(self, cause: str, retry_after: int = 0) -> None:
        self.cause, self.retry_after = cause, retry_after


class RefusedError(Error):
    """The site wants a token, or another."""


def host_of(url: str) -> str:
    return (urlsplit(url).hostname or "").removeprefix("www.")


def retried(link: str, call: Callable[[], T], received: Callable[[], int] = lambda: 0) -> T:
    """The back-off starts again whenever `received` has grown."""
    retries = most_received = 0
    while True:
        try:
            return call()
        except TemporaryError as error:
            fault = error
        except requests.exceptions.SSLError:
            raise Error(f"{host_of(link)} has no valid certificate. Check the link, and any proxy.") from None
        except (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError):
            fault = TemporaryError(f"The connection to {host_of(link)} failed")
        except requests.RequestException as error:
            raise Error(f"{link} cannot be downloaded ({type(error).__name__}). Check the link.") from None
        if received() > most_received:
            retries, most_received = 0, received()
        if retries == len(network.WAITS) or fault.retry_after > network.LONGEST_WAIT:
            raise Error(f"{fault.cause}. Check the link and the connection, and run this again: the download resumes.")
        network.wait_to_retry(fault.cause, retries, network.WAITS, fault.retry_after)
        retries += 1


def get(url: str, link: str, headers: Mapping[str, str] | None = None) -> requests.Response:
    """A response whose body is yet to be read, and is no web page. `link` is what the user gave.

    A token is sent only after a refusal, to its own site. requests drops it at a redirect to another host.
    """
    try:
        return _get(url, link, {**(headers or {})})
    except RefusedError:
        name = _SECRETS.get(host_of(url)) if url.startswith("https://") else None
        if not (token := name and (runtime.read_secret(name) or os.environ.get(name, "").strip())):
            raise RefusedError(_refusal(link, has_token=False)) from None
    try:
        if re.fullmatch(r"[!-~]+", token):
            return _get(url, link, {**(headers or {}), "Authorization": f"Bearer {token}"})
    except RefusedError:
        pass
    raise RefusedError(_refusal(link, has_token=True))


def _get(url: str, link: str, headers: dict[str, str]) -> requests.Response:
    with requests.Session() as session:
        session.headers.update({"Accept-Encoding": "identity", "User-Agent": "nbkit", **headers})
        response = session.get(url, stream=True, timeout=TIMEOUT_SECONDS)
        if host_of(url) in DRIVE and response.ok and _is_page(response):
            response = session.get(_past_the_warning(response), stream=True, timeout=TIMEOUT_SECONDS)
    status = response.status_code
    if response.ok and not _is_page(response):
        return response
    response.close()
    if status in (408, 429) or status >= 500:
        wait = response.headers.get("Retry-After", "")
        raise TemporaryError(f"{host_of(url)} is busy or down (HTTP {status})", int(wait) if wait.isdecimal() else 0)
    if status in (401, 403) or response.ok:
        raise RefusedError
    raise Error(f"There is no file at {link} (HTTP {status}). Check the link: the file may have been taken down.")


def _is_page(response: requests.Response) -> bool:
    """Drive calls a file that it does not know HTML too, and then offers it as an attachment."""
    is_html = response.headers.get("Content-Type", "").lower().startswith("text/html")
    return is_html and "attachment" not in response.headers.get("Content-Disposition", "")


def _past_the_warning(response: requests.Response) -> str:
    """Drive cannot scan a large file for viruses, and asks first. gdown keeps up with the forms of that page."""
    gdown = import_module("gdown.download")
    with response:
        page = next(response.iter_content(MOST_PAGE_BYTES), b"").decode(errors="replace")
    try:
        return urljoin(response.url, gdown.get_url_from_gdrive_confirmation(page))
    except gdown.FileURLRetrievalError:
        raise RefusedError from None


def _refusal(link: str, has_token: bool) -> str:
    if host_of(link) in DRIVE:
        return (
            f"Google Drive does not give out {link}. Share the file with Anyone with the link. If it is shared so, "
            "too many have downloaded it today: copy it to your own Drive, and share that."
        )
    if not (name := _SECRETS.get(host_of(link))):
        return (
            f"{link} leads to a web page or a login, and not to a file. Give the link of its download button. nbkit "
            "takes passwords and signatures out of a link, so download such a file yourself, and give its path."
        )
    how = runtime.how_to_give_a_token(name)
    page = "https://civitai.com/user/account, under API Keys" if host_of(link) in CIVITAI else network.TOKENS_PAGE
    if has_token:
        return f"{host_of(link)} refuses your {name} for {link}. Check that you may download it there, or {how}."
    return f"{host_of(link)} wants a login for {link}. Make a token at {page}, then {how}."
