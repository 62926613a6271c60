# Moves my-app to the canary in three steps, and back at once if more than 5% of its answers are errors.
apiVersion: argoproj.io/v1alpha1
kind: Rollout
metadata:
  name: my-app
spec:
  strategy:
    canary:
      trafficRouting:
        plugins:
          hashicorp/consul:
            serviceName: my-app
            stableSubsetName: stable
            canarySubsetName: canary
      analysis:
        templates:
          - templateName: error-rate
        args:
          - name: service
            value: my-app
      steps:
        - setWeight: 20
        - pause: { duration: 40s }
        - setWeight: 50
        - pause: { duration: 40s }
        - setWeight: 100
        - pause: { duration: 20s }
---
apiVersion: argoproj.io/v1alpha1
kind: AnalysisTemplate
metadata:
  name: error-rate
spec:
  args:
    - name: service
    - name: prometheus
      value: http://127.0.0.1:9090
  metrics:
    - name: error-rate
      initialDelay: 20s
      interval: 10s
      failureLimit: 1
      # A canary that gets no requests gives no result, and does not pass.
      successCondition: len(result) > 0 && result[0] < 0.05
      provider:
        prometheus:
          address: "{{args.prometheus}}"
          query: |
            (sum(rate(pointsman_requests_total{direction="outbound",service="{{args.service}}",subset="canary",code=~"5.."}[20s])) or vector(0))
            / (sum(rate(pointsman_requests_total{direction="outbound",service="{{args.service}}",subset="canary"}[20s])) > 0)
