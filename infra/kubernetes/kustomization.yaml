# kubectl create secret generic tokentape-keys --from-literal=TOKENTAPE_API_KEYS=tenant:key
# openssl genpkey -algorithm ed25519 -out key.pem
# kubectl create secret generic tokentape-audit --from-file=key.pem
# kubectl apply -k infra/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [edge.yaml, processor.yaml, worker.yaml]

images:
  - { name: tokentape, newName: registry.example/tokentape, newTag: 0.1.0 }
  - { name: tokentape-cuda, newName: registry.example/tokentape-cuda, newTag: 0.1.0 }

configMapGenerator:
  - name: tokentape
    literals:
      - TOKENTAPE_KAFKA=kafka:9092
      - TOKENTAPE_METRICS_HOST=0.0.0.0
      - TOKENTAPE_METRICS_PORT=9100

labels:
  - pairs: { app.kubernetes.io/name: tokentape }
    includeSelectors: true

patches:
  - path: every-role.yaml
    target: { kind: Deployment }
