# Consul service definitions. web reaches my-app at 127.0.0.1:9191, through its own sidecar.
services:
  - name: web
    id: web-1
    address: 127.0.0.1
    port: 8080
    connect:
      sidecar_service:
        port: 21000
        proxy:
          upstreams:
            - destination_name: my-app
              local_bind_port: 9191

  - name: my-app
    id: my-app-1
    address: 127.0.0.1
    port: 8081
    meta: { version: v1 }
    connect: { sidecar_service: { port: 21001 } }

  - name: my-app
    id: my-app-2
    address: 127.0.0.1
    port: 8082
    meta: { version: v1 }
    connect: { sidecar_service: { port: 21002 } }

  - name: my-app
    id: my-app-3
    address: 127.0.0.1
    port: 8083
    meta: { version: v1 }
    connect: { sidecar_service: { port: 21003 } }

  - name: my-app
    id: my-app-4
    address: 127.0.0.1
    port: 8084
    meta: { version: v2 }
    connect: { sidecar_service: { port: 21004 } }
