"""Downloads an image from a host that --allowed-media-domains names, under limits on time and size."""

import asyncio
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

import httpx2

from longstride.errors import RequestError
from longstride.frontend.images.decoding import check_file_size

MAX_REDIRECTS = 5

_HEADERS = {"accept-encoding": "identity", "user-agent": "longstride"}  # a compressed body could expand without limit


def fetch_image(url: str, allowed_hosts: Collection[str], timeout: float) -> bytes:
    """Returns the file at an HTTP URL. `timeout` is in seconds, and covers the whole download with its redirects."""
    try:
        _check_allowed(httpx2.URL(url), allowed_hosts)

        # Only a coroutine can be stopped at a deadline. It gets a thread, since the caller's may run an event loop.
        with ThreadPoolExecutor(max_workers=1) as executor:
            download = asyncio.wait_for(_download(url, allowed_hosts), timeout)
            return executor.submit(asyncio.run, download).result()
    except RequestError:
        raise
    except TimeoutError:
        raise RequestError("the image did not arrive within --media-url-timeout; send it as a data URL") from None
    except (httpx2.InvalidURL, ValueError):
        raise RequestError("the image's URL is not valid") from None
    except httpx2.HTTPError as error:
        raise RequestError(f"the image could not be fetched ({type(error).__name__})") from None


async def _download(url: str, allowed_hosts: Collection[str]) -> bytes:
    async with httpx2.AsyncClient(headers=_HEADERS, timeout=None) as client:
        request = client.build_request("GET", url)
        for _ in range(1 + MAX_REDIRECTS):
            response = await client.send(request, stream=True)
            try:
                if response.next_request is None:
                    return await _read_body(response)
            finally:
                await response.aclose()

            request = response.next_request
            _check_allowed(request.url, allowed_hosts)
    raise RequestError(f"the image's URL redirects more than {MAX_REDIRECTS} times")


async def _read_body(response: httpx2.Response) -> bytes:
    if not response.is_success:
        raise RequestError(f"the image's URL returned the status {response.status_code}")
    check_file_size(int(response.headers.get("content-length", 0)))

    data = bytearray()
    async for chunk in response.aiter_raw():
        data += chunk
        check_file_size(len(data))
    return bytes(data)


def _check_allowed(url: httpx2.URL, allowed_hosts: Collection[str]) -> None:
    if url.scheme not in ("http", "https"):
        raise RequestError("the image's URL redirects to one that is not HTTP")
    if url.host not in allowed_hosts:
        raise RequestError(
            f"the image's host {url.host[:255]!r} is not in --allowed-media-domains; "
            "add it there, or send the image as a data URL"
        )
    if (url.port or 0) not in range(2**16):
        raise RequestError("the image's URL has a port that is out of range")
