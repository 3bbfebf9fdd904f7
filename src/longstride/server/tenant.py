"""The tenant of a request: the holder of its API key. Tenants share no prefixes and cannot abort each other."""

import secrets
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Request


@dataclass(eq=False)
class TenantState:
    """One API key's identity, and the salt of its cached prefixes. A server without keys has one for all clients."""

    salt: str = field(default_factory=secrets.token_hex)

    def forget_prefixes(self) -> None:
        """Puts this tenant's prefixes out of reach. The cache evicts them as it does any that go unused."""
        self.salt = secrets.token_hex()


async def _get_salt(request: Request) -> str:
    """It is a coroutine, since FastAPI would send a plain function to its thread pool."""
    tenant: TenantState = request.scope["tenant"]
    return tenant.salt


# The type of a route's parameter that gets the caller's salt, which is the `tenant` of `InputProcessor`'s methods.
Tenant = Annotated[str, Depends(_get_salt)]
