# What `kvgate diff` compares inputs/contract.yaml with.
service: shop
backends: {own: {}, far: {}}
traffic_classes:
  chat: {max_prompt_tokens: 300, max_output_tokens: 500, p95_ttft_ms: 900}
  long: {max_prompt_tokens: 2000, max_output_tokens: 1000}
