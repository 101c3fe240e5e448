"""Read what kvgate decided: one request is reduced and one is refused. Start `kvgate serve` first."""

import os

from openai import APIStatusError, OpenAI

client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("OPENAI_API_KEY", "unused"),
)


def ask(question: str, max_tokens: int) -> None:
    try:
        # The client itself retries a 429 or a 503, at the time that kvgate gives in Retry-After.
        reply = client.chat.completions.with_raw_response.create(
            model="chat", messages=[{"role": "user", "content": question}], max_tokens=max_tokens, temperature=0
        )
    except APIStatusError as refusal:
        headers, outcome = refusal.response.headers, refusal.response.json()["error"]["message"]
    else:
        headers, outcome = reply.headers, reply.parse().choices[0].message.content
    for name, value in headers.items():
        if name.startswith(("x-kvgate-", "retry-after")):
            print(f"{name}: {value}")
    print(outcome, end="\n\n")


ask("What is the capital of France?", max_tokens=4096)  # more than the class gives
ask("Summarize this. " + "The quick brown fox jumps over the lazy dog. " * 100, max_tokens=50)  # more than it takes
