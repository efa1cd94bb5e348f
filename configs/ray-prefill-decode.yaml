# serve run configs/ray-prefill-decode.yaml
http_options:
  host: 127.0.0.1
  port: 8000
applications:
  - name: microengine
    import_path: microengine.ray:build_app
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      # Left to themselves, replicas on one machine would each count on half of its free memory.
      num_kv_blocks: 2048
      num_replicas: 1  # that decode
      # The prefill pool takes the options above, with these changes.
      prefill:
        num_replicas: 1
        max_num_batched_tokens: 128  # on a CPU, or short prompts wait for long steps
