"""Sends plain HTTP requests to any route of a scripted server."""

import json

USER_MESSAGE = {"role": "user", "content": "the fox"}

# A small valid body for each route that generates.
GENERATION_BODIES = {
    "/v1/completions": {"prompt": "the fox", "max_tokens": 60},
    "/v1/chat/completions": {"messages": [USER_MESSAGE], "max_tokens": 60},
    "/v1/responses": {"input": "the fox", "max_output_tokens": 60},
    "/v1/messages": {"messages": [USER_MESSAGE], "max_tokens": 60},
    "/generate": {"text": "the fox"},
}


def post(server, route, script="1", **fields):
    """Has the model say `script`, and posts the route's small body with these fields added."""
    server.director.set_output(script)
    body = GENERATION_BODIES.get(route, {}) | fields
    return server.http.post(route, json=body)


def post_for_json(server, route, script="1", **fields):
    """Does what `post` does, and returns the body of a successful response, or the events of a stream."""
    response = post(server, route, script, **fields)
    assert response.status_code == 200, response.text
    if fields.get("stream"):
        return parse_events(response.text.splitlines())
    return response.json()


def parse_events(lines):
    """Returns the JSON events in the lines of a stream."""
    data_lines = [line for line in lines if line.startswith("data: {")]
    return [json.loads(line.removeprefix("data: ")) for line in data_lines]


def assert_refused(response, reason):
    assert response.status_code == 400
    assert reason in response.json()["error"]["message"]


def walk_values(node):
    """Yields the container and the key or index of every value in a JSON body, at any depth."""
    keys = node if isinstance(node, dict) else range(len(node))
    for key in keys:
        yield node, key
        if isinstance(node[key], dict | list):
            yield from walk_values(node[key])
