"""Runs a file of requests as a batch job, which uses only the capacity that live traffic leaves."""

import json
import time

from openai import OpenAI

client = OpenAI()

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
