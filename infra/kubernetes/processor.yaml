apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokentape-processor
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: { app.kubernetes.io/component: processor }
  template:
    metadata:
      labels: { app.kubernetes.io/component: processor }
    spec:
      containers:
        - name: tokentape
          image: tokentape
          args: [processor]
          envFrom:
            - configMapRef: { name: tokentape }
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { memory: 4Gi }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tokentape-processor
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/component: processor }
