global: {scrape_interval: 15s, evaluation_interval: 15s}
rule_files: [/generated/alerts.yaml]
scrape_configs:
  - job_name: kvgate
    authorization: {credentials_file: /run/secrets/metrics_key}
    static_configs:
      - targets: ["kvgate:8000"]
