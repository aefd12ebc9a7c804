# A long-lived Ray cluster for `ray job submit`. It needs KubeRay 1.6 or later, and the secret in serve.yaml.
# KubeRay makes the token, in a Secret with the cluster's name.
# Give each job `--device cuda`. By default, one that starts before the GPU pods have joined runs on their CPUs.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: shoal-ray
spec:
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
              - name: SHOAL_API_KEY
                valueFrom:
                  secretKeyRef: {name: shoal, key: api-key}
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
---
# Reaches a `shoal serve --host 0.0.0.0` job on the head.
apiVersion: v1
kind: Service
metadata:
  name: shoal-ray-api
spec:
  selector: {ray.io/cluster: shoal-ray, ray.io/node-type: head}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 50051, appProtocol: kubernetes.io/h2c}
