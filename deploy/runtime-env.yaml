# For `ray job submit --runtime-env`, where every node has Shoal: from the image, or from pip.
# Whoever can reach the dashboard can read this, so keep keys in the nodes' own environment.
env_vars:
  # `ray job stop` kills after 3 s by default. A server drains for 30 s, and a batch job stores its last part.
  RAY_JOB_STOP_WAIT_TIME_S: "45"
