# More cases in the format of tests/conformance/httproute.json.
namespaces: { shop: {}, partner: {} }
services:
  shop/blue: { ports: [80], ready: true }
  shop/green: { ports: [80], ready: true }
  shop/red: { ports: [80, 8080], ready: true }
configs:
  filters:
    - &edge
      apiVersion: &v gateway.networking.k8s.io/v1
      kind: Gateway
      metadata: { namespace: shop, name: edge }
      spec: { gatewayClassName: under-test, listeners: [{ name: web, port: 80, protocol: HTTP }] }
    - apiVersion: *v
      kind: HTTPRoute
      metadata: { namespace: shop, name: filters }
      spec:
        parentRefs: [{ name: edge }]
        rules:
          - matches: [{ path: { value: /a/ } }]
            filters: [{ type: URLRewrite, urlRewrite: { path: { type: ReplacePrefixMatch, replacePrefixMatch: "" } } }]
            backendRefs: &blue [{ name: blue, port: 80 }]
          - matches: [{ path: { type: RegularExpression, value: "/a/[0-9]+" } }]
            backendRefs: &green [{ name: green, port: 80 }]
          - matches: [{ path: { value: /own } }]
            backendRefs:
              - name: blue
                port: 80
                filters: [{ type: RequestHeaderModifier, requestHeaderModifier: { set: [{ name: x-to, value: 50%b% }] } }]
          - matches: [{ path: { value: /away } }]
            filters:
              - type: RequestRedirect
                requestRedirect: { scheme: https, port: 8443, statusCode: 308, path: { type: ReplaceFullPath, replaceFullPath: /b } }
              - { type: ResponseHeaderModifier, responseHeaderModifier: { add: [{ name: x-why, value: moved }] } }
          - matches: [{ path: { value: /copies } }]
            filters:
              - { type: RequestMirror, requestMirror: { backendRef: { name: ghost, port: 80 } } }
              - { type: RequestMirror, requestMirror: { backendRef: { name: green, port: 80 } } }
              - { type: RequestMirror, requestMirror: { backendRef: { name: red, port: 8080 }, percent: 100 } }
            backendRefs: *blue
          - matches: [{ path: { value: /zero } }]
            backendRefs: [{ name: blue, port: 80, weight: 0 }]
          - matches: [{ path: { value: /retry } }]
            retry: { codes: [502], attempts: 2, backoff: 10ms }
            backendRefs: *blue
          - matches: [{ headers: [{ name: x-a, value: "1,2" }, { name: X-A, value: ignored }] }]
            backendRefs: *green
  grpc:
    - *edge
    - apiVersion: *v
      kind: GRPCRoute
      metadata: { namespace: shop, name: calls }
      spec:
        parentRefs: [{ name: edge }, &red { group: "", kind: Service, name: red, port: 80 }]
        rules:
          - { matches: [{ method: { method: Pay } }], backendRefs: *blue }
          - { matches: [{ method: { type: RegularExpression, service: 'shop\.C.*' } }], backendRefs: *green }
    - apiVersion: *v
      kind: HTTPRoute
      metadata: { namespace: shop, name: loses }
      spec: { parentRefs: [*red], rules: [{ backendRefs: *blue }] }
    - apiVersion: *v
      kind: HTTPRoute
      metadata: { namespace: shop, name: other-port }
      spec:
        parentRefs: [{ group: "", kind: Service, name: red, port: 8080 }]
        rules: [{ filters: [{ type: RequestRedirect, requestRedirect: { hostname: new.test } }] }]
cases:
  - id: prefix-replaced-by-nothing
    config: filters
    request: { to: &in { gateway: shop/edge, port: 80 }, method: GET, host: a.test, path: "/a?q" }
    expect: { status: 200, backend: shop/blue, path: "/?q" }
  - id: expression-beats-prefix
    config: filters
    request: { to: *in, method: HEAD, host: a.test, path: /a/12 }
    expect: { backend: shop/green, path: /a/12 }
  - id: backend-filter-is-plain-text
    config: filters
    request: { to: *in, method: GET, host: a.test, path: /own }
    expect: { backend: shop/blue, headers: { x-to: 50%b% } }
  - id: redirect-passes-response-filters
    config: filters
    request: { to: *in, method: POST, host: "a.test:81", path: "/away/x?q=1" }
    expect: { status: 308, location: "https://a.test:8443/b?q=1", responseHeaders: { x-why: moved } }
  - id: a-bad-mirror-is-dropped
    config: filters
    request: { to: *in, method: GET, host: a.test, path: /copies }
    expect:
      backend: shop/blue
      mirroredTo: [shop/green, shop/red]
      conditions: [{ route: shop/filters, type: ResolvedRefs, status: "False", reason: BackendNotFound }]
  - id: all-weights-zero
    config: filters
    request: { to: *in, method: GET, host: a.test, path: /zero }
    expect: { status: 500 }
  - id: retries-run-out
    config: filters
    request: &retry { to: *in, method: GET, host: a.test, path: /retry }
    backendScript: { failFirst: 9, failStatus: 502 }
    expect: { status: 502, backend: shop/blue, tries: 3 }
  - id: other-statuses-are-not-retried
    config: filters
    request: *retry
    backendScript: { failFirst: 1, failStatus: 503 }
    expect: { status: 503, backend: shop/blue, tries: 1 }
  - id: repeated-headers-are-joined
    config: filters
    request: { to: *in, method: GET, host: a.test, path: /, headers: { x-a: ["1", "2"] } }
    expect: { backend: shop/green }
  - id: method-of-any-service
    config: grpc
    request: { to: *in, method: POST, host: a.test, path: /bank.Till/Pay, grpc: true }
    expect: { grpcStatus: 0, backend: shop/blue }
  - id: in-the-mesh-grpc-wins
    config: grpc
    request: { from: partner, to: { service: shop/red, port: 80 }, method: POST, host: red, path: /shop.Cart/Pay, grpc: true }
    expect:
      grpcStatus: 0
      backend: shop/green
      conditions: [{ route: shop/loses, type: Accepted, status: "False", reason: Conflicted }]
  - id: a-mesh-redirect-keeps-the-service-port
    config: grpc
    request: { from: partner, to: { service: shop/red, port: 8080 }, method: GET, host: red, path: /x }
    expect: { status: 302, location: "http://new.test:8080/x" }
