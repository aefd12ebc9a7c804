# The settings of program.py, and some of a server, in each spelling that a config file allows.
served_model_name: fish
device: cpu
max-model-len: 2048
routing: least-loaded
kv_max_tokens: 4096
kv_cache_config:
  tokens_per_block: 16
  host_cache_size: 8MiB
max_queued_requests: 64
max_body_size: 1MiB
