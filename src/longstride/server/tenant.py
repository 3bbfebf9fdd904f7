"""The tenant of a request: the holder of its API key. Tenants share no prefixes and cannot abort each other."""

import secrets
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Self

from fastapi import Depends, Request

from longstride.platform.user_cache import private_folder, read_checked, write_checked


@dataclass(eq=False)
class TenantState:
    """One API key's identity, and the salt of its cached prefixes. A server without keys has one for all clients."""

    salt: str = field(default_factory=secrets.token_hex)
    salt_file: Path | None = None  # beside the disk cache, whose files are of no use without the salt

    @classmethod
    def for_key(cls, key_digest: bytes, prefix_cache_dir: str | None) -> Self:
        """With a disk cache, a key has the salt that it had before a restart."""
        if prefix_cache_dir is None:
            return cls()

        salt_file = private_folder(Path(prefix_cache_dir).expanduser()) / "salts" / key_digest.hex()
        stored_salt = read_checked(salt_file)
        if stored_salt:
            return cls(stored_salt.decode(), salt_file)
        tenant = cls(salt_file=salt_file)
        tenant._store_salt()
        return tenant

    def forget_prefixes(self) -> None:
        """Puts this tenant's prefixes out of reach. The caches evict them as they do any that go unused."""
        self.salt = secrets.token_hex()
        self._store_salt()

    def _store_salt(self) -> None:
        if self.salt_file is None:
            return
        with suppress(OSError):
            self.salt_file.unlink(missing_ok=True)  # even on a full disk, the old salt must not come back
            private_folder(self.salt_file.parents[2])
            write_checked(self.salt_file, self.salt.encode())


async def _get_salt(request: Request) -> str:
    """It is a coroutine, since FastAPI would send a plain function to its thread pool."""
    tenant: TenantState = request.scope["tenant"]
    return tenant.salt


# The type of a route's parameter that gets the caller's salt, which is the `tenant` of `InputProcessor`'s methods.
Tenant = Annotated[str, Depends(_get_salt)]
