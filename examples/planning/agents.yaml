# A contract for agents. Simulate it with agents-mix.yaml.
service: agents

traffic_classes:
  agent:
    max_prompt_tokens: 30000  # a session's last prompt must fit
    max_output_tokens: 512
    p95_ttft_ms: 3000
    p95_tpot_ms: 80
