# docker compose -f docker/compose.gpu.yaml -f docker/compose.prometheus.yaml up
services:
  prometheus:
    image: prom/prometheus:v3.5.0
    ports:
      - "127.0.0.1:9090:9090"
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus
    configs:
      - source: api-key
        target: /etc/prometheus/api-key
    restart: unless-stopped

configs:
  api-key:
    content: ${GRAMSERVE_API_KEY:-none}

volumes:
  prometheus:
