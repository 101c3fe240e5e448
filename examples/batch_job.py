"""Run a file of requests as a batch job, on the capacity that live traffic leaves. Start `kvgate serve` first."""

import json
import os
import time

from openai import OpenAI

client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("OPENAI_API_KEY", "unused"),  # the default contract has no keys
)

lines = []
for country in ("France", "Japan", "Kenya"):
    messages = [{"role": "user", "content": f"What is the capital of {country}?"}]
    body = {"model": "chat", "messages": messages, "max_tokens": 16, "temperature": 0}
    lines.append(json.dumps({"custom_id": country, "method": "POST", "url": "/v1/chat/completions", "body": body}))
lines.append("a bad line does not stop the others")

file = client.files.create(file=("capitals.jsonl", "\n".join(lines).encode()), purpose="batch")
batch = client.batches.create(input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h")
while batch.status not in ("completed", "failed", "expired", "cancelled"):
    time.sleep(0.5)
    batch = client.batches.retrieve(batch.id)

print(f"{batch.status}: {batch.request_counts.completed} of {batch.request_counts.total}")
if batch.output_file_id:
    for result in map(json.loads, client.files.content(batch.output_file_id).iter_lines()):
        print(f"{result['custom_id']}: {result['response']['body']['choices'][0]['message']['content']}")
if batch.error_file_id:
    for result in map(json.loads, client.files.content(batch.error_file_id).iter_lines()):
        print((result["error"] or result["response"]["body"]["error"])["message"])
