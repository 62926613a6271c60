# Routers and splitters need a protocol that has requests.
apiVersion: consul.hashicorp.com/v1alpha1
kind: ServiceDefaults
metadata:
  name: my-app
spec:
  protocol: http
