"""Batch jobs as a user of the official client runs them."""

import json

from support.gate import until

COMPLETIONS = "/v1/completions"
ENDED = ("completed", "failed", "expired", "cancelled")
QUICK = {"batch_tick_s": 0.02, "disk_spare_bytes": 0}


def line(custom_id, prompt="Hello", **body):
    fields = {"prompt": prompt, "max_tokens": 4, "temperature": 0, **body}
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": COMPLETIONS, "body": fields}).encode()


def lines(count, **body):
    return b"\n".join(line(f"id-{index}", f"Prompt {index}", **body) for index in range(count))


def as_tenant(server, tenant, **headers):
    return server.openai.with_options(default_headers={"X-Tenant-Id": tenant, **headers})


def upload(client, content, name="input.jsonl", **fields):
    return client.files.create(file=(name, content), purpose="batch", **fields)


def start(client, content, endpoint=COMPLETIONS, **fields):
    file = upload(client, content)
    return client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h", **fields)


def wait_for(client, batch, condition):
    return until(lambda: condition(now := client.batches.retrieve(batch.id)) and now, f"a change in {batch.id}")


def ended(client, batch):
    return wait_for(client, batch, lambda now: now.status in ENDED)


def results(client, file_id):
    return [json.loads(row) for row in client.files.content(file_id).content.splitlines()] if file_id else []


def texts(client, batch):
    rows = results(client, batch.output_file_id)
    return [(row["custom_id"], row["response"]["body"]["choices"][0]["text"]) for row in rows]


def held_by(server):
    return [job["held_by"] for job in server.status()["batches"]["jobs"]]
