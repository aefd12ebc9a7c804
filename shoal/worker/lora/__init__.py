"""LoRA adapters on a worker: reading them from PEFT's files, and keeping them on the host and in device slots."""
