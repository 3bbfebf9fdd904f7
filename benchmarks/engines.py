"""Drives an engine directly, with no front end."""

from longstride.frontend.request_builder import RequestBuilder


def add_message(engine, message):
    """Adds a request, and returns the scheduler's own `Request`, whose tokens a benchmark can watch."""
    engine.add(message)
    return engine.scheduler.requests[message.request_id]


def add_request(engine, prompt, params):
    return add_message(engine, RequestBuilder(engine.info).build(prompt, params))
