# Names the two versions.
apiVersion: consul.hashicorp.com/v1alpha1
kind: ServiceResolver
metadata:
  name: my-app
spec:
  subsets:
    v1:
      filter: Service.Meta.version == "v1"
    v2:
      filter: Service.Meta.version == "v2"
