# The way in to config/canary or config/kubernetes. Requests for my-app go on through its router and splitter.
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata:
  name: edge
spec:
  gatewayClassName: pointsman
  listeners:
    - name: web
      port: 80
      protocol: HTTP
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: my-app
spec:
  parentRefs:
    - name: edge
  hostnames: [my-app]
  rules:
    - backendRefs:
        - name: my-app
          port: 8080
