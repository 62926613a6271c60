# The entries that rollout.yaml works on. The instances are those of ../canary/services.yaml.
apiVersion: consul.hashicorp.com/v1alpha1
kind: ServiceDefaults
metadata:
  name: my-app
spec:
  protocol: http
---
apiVersion: consul.hashicorp.com/v1alpha1
kind: ServiceResolver
metadata:
  name: my-app
spec:
  subsets:
    stable:
      filter: Service.Meta.version == "v1" # A promotion changes this.
    canary:
      filter: Service.Meta.version == "v2" # You change this for each release.
---
apiVersion: consul.hashicorp.com/v1alpha1
kind: ServiceSplitter
metadata:
  name: my-app
spec:
  splits:
    - weight: 100
      serviceSubset: stable
    - weight: 0
      serviceSubset: canary
---
# Beta users get the canary at any weight, but not after an abort.
apiVersion: consul.hashicorp.com/v1alpha1
kind: ServiceRouter
metadata:
  name: my-app
spec:
  routes:
    - match:
        http:
          header:
            - name: x-user-group
              exact: beta
      destination:
        serviceSubset: canary
