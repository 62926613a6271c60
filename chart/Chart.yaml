apiVersion: v2
name: pointsman
description: A service-mesh sidecar that runs Consul's discovery chain over mutual TLS
type: application
version: 0.1.0
appVersion: 0.1.0
# Native sidecars, webhook match conditions and the sleep hook.
kubeVersion: ">=1.30.0-0"
