# Beta users always get v2. Everyone else goes on to the splitter.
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
        serviceSubset: v2
