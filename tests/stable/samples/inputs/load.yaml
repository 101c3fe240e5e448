version: 1
backends:
  own: {kv_percent: 5, decoding: 20, prefill_tokens: 100}
  far: {down: true}
earlier:
  - {count: 3, over_seconds: 30, request: {tenant_id: acme, task_type: chat, prompt_tokens: 800}}
tokens_today: 60000
