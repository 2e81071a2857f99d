scrape_configs:
  - job_name: gramserve
    scrape_interval: 15s
    authorization:
      credentials_file: /etc/prometheus/api-key
    static_configs:
      - targets: ["gramserve:8000"]
