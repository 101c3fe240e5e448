"""The label under which a request to an unknown route is counted. It comes from this list, never from the caller."""

import re

OTHER = "other"
# What clients of well-known APIs ask for. Each stands for all that lies under it too.
_ROUTES = (
    # OpenAI
    "/v1/assistants /v1/audio/speech /v1/audio/transcriptions /v1/audio/translations /v1/chat/completions "
    "/v1/containers /v1/conversations /v1/evals /v1/fine_tuning /v1/images /v1/moderations /v1/realtime "
    "/v1/responses/compact /v1/responses/input_tokens /v1/responses /v1/threads /v1/traces /v1/uploads "
    "/v1/vector_stores /v1/videos "
    # Anthropic, Azure, Gemini, Bedrock and Cohere
    "/v1/complete /v1/messages/batches /openai /v1beta /model /v1/chat /v1/embed /v2/chat /v2/embed "
    # Ollama, vLLM, SGLang, llama.cpp, and Hugging Face's servers
    "/api/chat /api/embed /api/embeddings /api/generate /api/show /api/tags /api/version /classify /detokenize "
    "/pooling /score /v1/score /generate /apply-template /completion /embedding /infill /props /slots /embed "
    # A base URL that lacks /v1, or has it where the client adds its own
    "/chat/completions /completions /embeddings /messages /models /rerank /responses /v1/v1"
)
_ROUTE = re.compile(f"(?:{'|'.join(sorted(_ROUTES.split(), key=len, reverse=True))})(?=/|\\Z)")


def route_label(path: str) -> str:
    return known[0] if (known := _ROUTE.match(path)) else OTHER
