"""Ask what would happen to a request, without running it or being charged. Start `kvgate serve` first."""

import os

from openai import OpenAI

base_url = os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1")
client = OpenAI(
    base_url=base_url.rstrip("/").removesuffix("/v1"),  # kvgate's own routes are beside /v1
    api_key=os.environ.get("OPENAI_API_KEY", "unused"),
)

for prompt_tokens in (200, 3_000, 18_400):
    answer = client.post("/kvgate/decide", body={"prompt_tokens": prompt_tokens, "max_tokens": 100}, cast_to=object)
    where = f" in class {answer['traffic_class']}" if answer["traffic_class"] else ""
    print(f"{prompt_tokens} tokens: {answer['decision']}{where}. {answer['message']}")
