apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokentape-edge
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: { app.kubernetes.io/component: edge }
  template:
    metadata:
      labels: { app.kubernetes.io/component: edge }
    spec:
      containers:
        - name: tokentape
          image: tokentape
          args: [edge, --host, 0.0.0.0]
          envFrom:
            - configMapRef: { name: tokentape }
            - secretRef: { name: tokentape-keys }
          ports:
            - { name: http, containerPort: 8000 }
          env:
            - { name: TOKENTAPE_AUDIT_KEY_FILE, value: /audit/key.pem }
          volumeMounts:
            - { name: audit-key, mountPath: /audit, readOnly: true }
          lifecycle:
            # The Service stops sending connections here before the edge begins to drain.
            preStop:
              sleep: { seconds: 5 }
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { memory: 4Gi }
      volumes:
        - name: audit-key
          secret: { secretName: tokentape-audit, defaultMode: 0440 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tokentape-edge
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/component: edge }
---
apiVersion: v1
kind: Service
metadata:
  name: tokentape
spec:
  selector: { app.kubernetes.io/component: edge }
  ports:
    - { name: http, port: 80, targetPort: http }
