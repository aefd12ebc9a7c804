# A batch job on a Ray cluster of its own, which is deleted afterwards. It needs KubeRay 1.6 or later.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: shoal-batch
spec:
  entrypoint: >-
    shoal batch HuggingFaceTB/SmolLM2-135M-Instruct --device cuda --workers 2
    -i s3://bucket/requests.jsonl -o s3://bucket/results
  backoffLimit: 3 # each retry gets a new cluster, and resumes
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "45"
  rayClusterSpec:
    rayVersion: "2.61.0" # the image's
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"} # it runs the job's own process, and no worker
      template:
        spec:
          securityContext: {runAsNonRoot: true}
          containers:
            - name: ray-head
              image: registry.example.com/shoal:0.1.0
              env:
                - &hub-token
                  name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: shoal, key: hf-token, optional: true}
              envFrom: # AWS_ACCESS_KEY_ID and the like. Only the head reads and writes batch files.
                - secretRef: {name: shoal-storage, optional: true}
              resources:
                requests: {cpu: "4", memory: 8Gi}
                limits: {memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            securityContext: {runAsNonRoot: true}
            containers:
              - name: ray-worker
                image: registry.example.com/shoal:0.1.0
                env: [*hub-token]
                resources:
                  requests: {cpu: "4", memory: 32Gi}
                  limits: {cpu: "4", memory: 32Gi, nvidia.com/gpu: "1"}
