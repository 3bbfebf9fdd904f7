"""The tenant of a request: the holder of its API key. Tenants share no prefixes and cannot abort each other."""

from typing import Annotated

from fastapi import Depends, Request


async def _get_tenant(request: Request) -> str:
    """Returns the digest of the request's API key, which the gate has checked, or "" if the route needs no key."""
    tenant: str = request.scope["tenant"]
    return tenant


Tenant = Annotated[str, Depends(_get_tenant)]
