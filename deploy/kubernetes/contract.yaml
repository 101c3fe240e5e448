version: 1
service: generation-api

backends:
  main:
    upstream:
      kind: vllm
      urls: ["dns+http://vllm:8000/v1"]
      model: Qwen/Qwen2.5-7B-Instruct
      max_concurrent_requests: 1024  # --max-num-seqs in vllm.yaml, which vLLM does not report

traffic_classes:
  chat_short: {max_prompt_tokens: 2000, max_output_tokens: 500, priority: high, p95_ttft_ms: 900, p95_tpot_ms: 80}
  long_summary: {max_prompt_tokens: 24000, max_output_tokens: 1500, p95_ttft_ms: 5000}

tenants:
  product:
    api_keys: [{env: KVGATE_API_KEY}]
    quotas: {requests_per_minute: 6000, tokens_per_day: 2000000000}

state:
  redis: {url: "redis://redis:6379"}

guards:
  reject_if_kv_pressure_above_percent: 92
