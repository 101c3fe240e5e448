# Three classes on two CPU cores. Serve this, open http://127.0.0.1:8000/kvgate/, and overload it from this folder:
#   kvgate bench contract.yaml --url http://127.0.0.1:8000/v1 --trace mix.yaml --rate 2
version: 1
service: assistant

backends:
  main:
    engine:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      kv_cache: {tokens: 6000}

traffic_classes:
  chat:
    max_prompt_tokens: 256
    max_output_tokens: 64
    priority: high
    p95_ttft_ms: 2000
    p95_tpot_ms: 200
  extraction:
    max_prompt_tokens: 1024
    max_output_tokens: 32
    p95_ttft_ms: 8000
    p95_tpot_ms: 400
  summary:
    max_prompt_tokens: 2560
    max_output_tokens: 64
    priority: low
    p95_ttft_ms: 15000
    p95_tpot_ms: 400

tenants:
  acme: {weight: 2, quotas: {tokens_per_minute: 40000}}
  globex: {quotas: {tokens_per_minute: 40000}}
  "*": {quotas: {requests_per_minute: 10}}

guards:
  reject_if_kv_pressure_above_percent: 92
  cancel_releases_kv_blocks: required
