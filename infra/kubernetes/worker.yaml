# For another model, copy this with its own name, component label and --model.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokentape-worker
spec:
  replicas: 2
  strategy:
    # No spare GPU is needed: the remaining workers continue the responses of the one that stops.
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  selector:
    matchLabels: { app.kubernetes.io/component: worker }
  template:
    metadata:
      labels: { app.kubernetes.io/component: worker }
    spec:
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: tokentape
          image: tokentape-cuda
          args: [worker, --device, cuda, --model, Qwen/Qwen3-8B]
          envFrom:
            - configMapRef: { name: tokentape }
          resources:
            requests: { cpu: "4", memory: 24Gi }
            limits: { memory: 48Gi, nvidia.com/gpu: 1 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tokentape-worker
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/component: worker }
