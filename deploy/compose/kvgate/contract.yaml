version: 1
service: assistant

traffic_classes:
  chat: {max_prompt_tokens: 512, max_output_tokens: 512, priority: high, p95_ttft_ms: 3000, p95_tpot_ms: 200}
  long: {max_prompt_tokens: 4096, max_output_tokens: 1024, p95_ttft_ms: 30000}

tenants:
  product:
    api_keys: [{env: KVGATE_API_KEY}]
    quotas: {requests_per_minute: 600, tokens_per_day: 20000000}

state:
  redis: {url: "redis://redis:6379"}
