"""Keeps API keys and other secrets out of error messages."""

import re
from collections.abc import Sequence

SECRET_FLAGS = ("--api-key", "--admin-api-key", "--hf-token", "--ssl-keyfile-password", "--connect-code")

_FLAG_AND_VALUE = re.compile(r"(?P<name>--[^=\s]*)[=\s]?(?P<value>.*)", re.DOTALL)


def redact_secrets(message: str, argv: Sequence[str]) -> str:
    """Returns a usage error with *** in place of each word that follows a secret's flag."""
    for secret in _find_secrets(argv):
        whole_word = rf"(?<![\w-]){re.escape(secret)}(?![\w-])"
        message = re.sub(whole_word, "***", message)
    return message


def _find_secrets(argv: Sequence[str]) -> list[str]:
    """Returns every value from a secret's flag up to the next flag, even one in the same word as its flag."""
    secrets = []
    follows_secret_flag = False
    for word in argv:
        value = word
        flag = _FLAG_AND_VALUE.fullmatch(word)
        if flag:
            follows_secret_flag = flag["name"].replace("_", "-") in SECRET_FLAGS
            value = flag["value"]

        if follows_secret_flag and value:
            secrets.append(value)
    return secrets
