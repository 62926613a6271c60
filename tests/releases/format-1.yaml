# The Rollout whose run format-1.json is the state of.
apiVersion: argoproj.io/v1alpha1
kind: Rollout
metadata: { name: api }
spec:
  strategy:
    canary:
      trafficRouting:
        plugins:
          hashicorp/consul: { serviceName: api, stableSubsetName: v1, canarySubsetName: v2 }
      analysis: &check
        templates: [{ templateName: check }]
      steps:
        - setHeaderRoute: { name: beta, match: [{ headerName: x-group, headerValue: { exact: beta } }] }
        - setMirrorRoute: { name: shadow, percentage: 10, match: [{ path: { prefix: /shop } }] }
        - setWeight: 20
        - pause: { duration: 1s }
        - analysis: *check
        - pause: {}
---
apiVersion: argoproj.io/v1alpha1
kind: AnalysisTemplate
metadata: { name: check }
spec:
  args: [{ name: prometheus }]
  metrics:
    - name: errors
      count: 2
      interval: 100ms
      successCondition: result[0] < 0.05
      provider:
        prometheus: { address: "http://{{args.prometheus}}", query: errors }
