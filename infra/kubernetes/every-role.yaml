# Merged into each Deployment.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    metadata:
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9100" }
    spec:
      # Otherwise a Service named tokentape would set TOKENTAPE_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: tokentape
          ports:
            - { name: metrics, containerPort: 9100 }
          # A worker answers only once its model is loaded, which may take an hour to download.
          startupProbe:
            httpGet: { path: /health, port: metrics }
            periodSeconds: 2
            failureThreshold: 1800
          livenessProbe:
            httpGet: { path: /health, port: metrics }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /ready, port: metrics }
            periodSeconds: 5
            timeoutSeconds: 3
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: tmp, mountPath: /tmp }
      # Nothing here needs to outlive a pod: an index is rebuilt, and a model is fetched again.
      volumes:
        - { name: data, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
