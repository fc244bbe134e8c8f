"""Turning an error of the Hub's clients into its cause and the way out."""

import errno
import re
from typing import Literal

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from pong_mcts.errors import summary

Access = Literal["read", "write"]

OFFLINE = "Offline mode is on (HF_HUB_OFFLINE), so the Hub was not contacted."
_QUOTA = re.compile(r"quota|storage (limit|space)|limit (reached|exceeded)", re.IGNORECASE)
# The Xet client and the LFS batch API give the HTTP status only in their text.
_STATUS = re.compile(r"HTTP status \w+ error \((\d{3})|error (\d{3}): ")
_XET_TOKEN_URL = r"/api/\S+/xet-(?:read|write)-token/\w+"
_DISK_ERRORS = errno.ENOSPC, errno.EDQUOT, errno.EROFS
_DISK_IN_TEXT = re.compile("No space left on device|not enough space on the disk")


def explain(error: BaseException, repo: str, access: Access, token: str | None) -> str:
    """Say why a request to read or write `repo` failed, and what to do. It never shows `token`."""

    def quote(text: str) -> str:
        return " ".join(text.replace(token or "\0", "***").split())[:400]

    if constants.HF_HUB_OFFLINE:
        return f"{OFFLINE} The cache does not have what is needed. Unset it to download that."
    chain = _causes(_with_server_message(error, token))
    for cause in chain:
        if (response := getattr(cause, "response", None)) is not None:
            message = quote(getattr(cause, "server_message", None) or "")
            code = response.headers.get("X-Error-Code")
            return _refusal(response.status_code, code, message, repo, access)
    for cause in chain:
        if found := _STATUS.search(str(cause)):
            message = "" if found[1] else quote(str(cause)[found.end() :])
            return _refusal(int(found[1] or found[2]), None, message, repo, access)
        if _is_about_a_local_file(cause):
            return f"A file on this machine cannot be used ({quote(summary(cause))})."
    return (
        f"The Hub could not be reached, or the transfer broke off ({quote(summary(error))}). "
        "Check the id and the network, and run it again."
    )


def _causes(error: BaseException) -> list[BaseException]:
    """The error and all that led to it. The client often wraps a refusal in another error."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return chain


def _with_server_message(error: BaseException, token: str | None) -> BaseException:
    """If the Hub refused the Xet client a storage token, ask for it again to learn the reason.

    That client drops the Hub's message, and a 403 can mean a full quota as well as no permission.
    """
    url = re.search(re.escape(constants.ENDPOINT) + _XET_TOKEN_URL, str(error))
    if url and _STATUS.search(str(error)):
        try:
            headers, session = build_hf_headers(token=token), huggingface_hub.get_session()
            hf_raise_for_status(session.get(url[0], headers=headers, timeout=10))
        except Exception as second:
            return second if getattr(second, "response", None) is not None else error
    return error


def _is_about_a_local_file(error: BaseException) -> bool:
    if isinstance(error, OSError) and (error.filename or error.errno in _DISK_ERRORS):
        return True
    return _DISK_IN_TEXT.search(str(error)) is not None


def _refusal(status: int, code: str | None, message: str, repo: str, access: Access) -> str:
    """The advice for an HTTP status, with the Hub's `X-Error-Code` and message if it sent them."""
    said = f' It said: "{message}"' if message else ""
    if code == "GatedRepo":
        return (
            f"{repo} is gated. Request access on its page on the Hub. When that is granted, run "
            "`hf auth login` with a token of the same account that may read gated repos."
        )
    if status == 429 and code != "EgressLimitReached":
        return f"The Hub refused: too many requests. Wait a few minutes, and run it again.{said}"
    over_limit = status == 402 or (status < 500 and _QUOTA.search(message))
    if code == "EgressLimitReached" or (over_limit and access == "read"):
        return (
            "The Hub refused: the account's download limit is reached. Wait until it renews, or "
            f"run `hf auth login` with an account that has a higher limit.{said}"
        )
    if over_limit or status in (413, 507):
        return (
            "The Hub refused: a storage quota or size limit is reached. Free some storage in the "
            f"account, or upload to another account.{said}"
        )
    if status == 401:
        return (
            "The Hub did not accept the token, or the repo is private or does not exist. "
            "Check the id, and run `hf auth login` with a current token."
        )
    if status == 403 and message:
        return f"The token has no permission to {access} {repo}. Use one that has.{said}"
    if status == 403:
        limit = "storage quota" if access == "write" else "download limit"
        return (
            f"The Hub refused with status 403 and no reason. Check that the token has permission "
            f"to {access} {repo}, and that the account is within its {limit}."
        )
    if status == 404:
        return f"The Hub has no such repo, revision or file, or the token may not {access} {repo}."
    if status >= 500:
        return f"The Hub had an error of its own ({status}). Wait, and run it again.{said}"
    return f"The Hub answered with status {status}. Fix that if you can, and run it again.{said}"
