# A busy moment, for `kvgate explain --load`.
backends:
  main: {kv_percent: 5, decoding: 20}
earlier:
  - {count: 3, request: {tenant_id: acme, task_type: chat, prompt_tokens: 800}}
tokens_today: 60000
