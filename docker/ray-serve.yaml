# serve deploy docker/ray-serve.yaml
proxy_location: EveryNode
http_options:
  # 0.0.0.0 exposes it to other machines. Set GRAMSERVE_API_KEY on every node first.
  host: 127.0.0.1
  port: 8000

applications:
  - name: gramserve
    import_path: server.ray_serve:app
    route_prefix: /
    runtime_env:
      env_vars:
        # The variables of `gramserve serve`.
        GRAMSERVE_MODEL: HuggingFaceTB/SmolLM2-360M-Instruct
    deployments:
      - name: Replica
        num_replicas: 2
        ray_actor_options:
          num_gpus: 1
          num_cpus: 2 # the front end and the engine
