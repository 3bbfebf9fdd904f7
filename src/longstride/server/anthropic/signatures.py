"""Carries omitted thinking in its block's signature, so that it returns to the prompt in the next turn.

The server stores nothing, and a client sends each signature back unchanged. The thinking is encoded, not encrypted.
"""

import base64

from longstride.errors import RequestError
from longstride.server.common.encoding import Json

_PREFIX = "thinking:"


def encode_thinking(thinking: str) -> str:
    """Returns a signature that holds this thinking."""
    encoded = base64.b64encode(thinking.encode())
    return _PREFIX + encoded.decode()


def read_thinking(block: Json, where: str) -> str:
    """Returns the text of a thinking block, from its signature if that holds it."""
    signature = block.get("signature")
    if not isinstance(signature, str) or not signature.startswith(_PREFIX):
        return str(block["thinking"])

    encoded = signature.removeprefix(_PREFIX)
    try:
        return base64.b64decode(encoded, validate=True).decode()
    except ValueError:
        raise RequestError(f"a thinking block in {where} has a damaged signature; send it back unchanged") from None
