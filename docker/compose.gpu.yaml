# docker compose -f docker/compose.gpu.yaml up
name: gramserve

services:
  gramserve:
    extends:
      file: compose.cpu.yaml
      service: gramserve
    image: gramserve:cuda
    build:
      context: ..
      target: cuda
    environment:
      GRAMSERVE_DEVICE: cuda # an error, rather than a slow server, if the GPU is not passed through
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

volumes:
  models:
  cache:
