"""The paths that several parts of the server treat specially."""

READINESS_PATHS = ("/health", "/ping")  # the second is SageMaker's name
LIVENESS_PATH = "/liveness"
LOAD_PATHS = ("/v1/loads", "/get_load", "/load")  # they tell no more than /metrics
PUBLIC_PATHS = {*READINESS_PATHS, LIVENESS_PATH, "/health_generate", "/metrics", *LOAD_PATHS}  # these need no API key

PAGE_PREFIX = "/page/"
MARKDOWN_PATH = f"{PAGE_PREFIX}markdown"


def is_routine(path: str) -> bool:
    """Returns whether probes, scrapers or the chat page call it all the time, so that it would flood a log."""
    return path in PUBLIC_PATHS or path.startswith(PAGE_PREFIX)


TRAINER_PATHS = (
    "/pause",
    "/pause_generation",
    "/resume",
    "/continue_generation",
    "/update_weights",
    "/update_weights_from_disk",
    "/sleep",
    "/release_memory_occupation",
    "/wake_up",
    "/resume_memory_occupation",
)
