"""Which routes of llama-server and Ollama take images, and how each API words an error."""

from typing import Any

#: Ends of paths, so that they hold under /v1 and under llama-server's --api-prefix.
_OLLAMA = ("/api/chat", "/api/generate")
_ANTHROPIC = ("/v1/messages", "/v1/messages/count_tokens")
_OTHERS = (
    "/completion", "/completions", "/responses", "/input_tokens", "/apply-template", "/infill", "/embedding",
    "/embeddings", "/rerank", "/reranking", "/systemone",
)  # fmt: skip


def takes_images(method: str, path: str) -> bool:
    return method == "POST" and path.endswith(_OLLAMA + _ANTHROPIC + _OTHERS)


def error_body(path: str, status: int, message: str) -> dict[str, Any]:
    if path.endswith(_ANTHROPIC):
        kind = {400: "invalid_request_error", 413: "request_too_large"}.get(status, "api_error")
        return {"type": "error", "error": {"type": kind, "message": message}}
    if path.startswith("/api/") and not path.startswith("/api/v1/"):
        return {"error": message}
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"code": status, "message": message, "type": kind}}
