# A service on Llama-2-70B, to plan without a GPU. From this folder:
#   kvgate validate contract.yaml --profile llama-2-70b-4xh100.json --replicas 3
#   kvgate explain contract.yaml request.json --profile llama-2-70b-4xh100.json --load load.yaml
#   kvgate test contract.yaml cases.yaml --profile llama-2-70b-4xh100.json
version: 1
service: assistant-api

backends:
  main:
    engine: {model: ./llama-2-70b-32k.json}  # only its shape; to serve, name the model itself

traffic_classes:
  chat:
    max_prompt_tokens: 2000
    max_output_tokens: 500
    priority: high
    p95_ttft_ms: 900
    p95_tpot_ms: 80
    expected: {requests_per_minute: 240, prompt_tokens: 1000, output_tokens: 200}
  summary:
    max_prompt_tokens: 24000
    max_output_tokens: 1500
    p95_ttft_ms: 8000
    queue_policy: delay_or_route
    route_to: [batch]
    expected: {requests_per_minute: 20, prompt_tokens: 9000, output_tokens: 400}

tenants:
  acme: {weight: 3}
  "*":
    classes: [chat]
    quotas: {requests_per_minute: 20, tokens_per_day: 100000}

guards:
  reject_without_tenant_id: true
  reject_if_kv_pressure_above_percent: 92
