# docker compose -f docker/compose.cpu.yaml up
name: gramserve

services:
  gramserve:
    image: gramserve:cpu
    build:
      context: ..
      target: cpu
    ports:
      # Set GRAMSERVE_API_KEY before you publish it to other machines.
      - "${PUBLISH:-127.0.0.1:8000}:8000"
    environment:
      # These come from your shell, if they are set. Add any other GRAMSERVE_* variable here.
      GRAMSERVE_MODEL:
      GRAMSERVE_REVISION:
      GRAMSERVE_SERVED_MODEL_NAME:
      GRAMSERVE_API_KEY:
      GRAMSERVE_API_KEYS:
      HF_TOKEN:
      GRAMSERVE_DRAIN_SECONDS: "30"
    volumes:
      - models:/models
      - cache:/cache
    init: true
    restart: unless-stopped
    stop_grace_period: 40s
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

volumes:
  models:
  cache:
