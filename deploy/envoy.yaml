# Envoy on port 8081, asking `rollyard serve --picker` on port 9002 where each request goes: envoy -c envoy.yaml
static_resources:
  listeners:
    - address:
        socket_address: {address: 127.0.0.1, port_value: 8081}
      tcp_backlog_size: 8192
      filter_chains:
        - filters:
            - name: http
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: rollouts
                stream_idle_timeout: 0s  # a request may wait for room, or run unstreamed, for any time
                route_config:
                  virtual_hosts:
                    - name: pool
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          route: {cluster: replicas, timeout: 0s}
                http_filters:
                  - name: picker
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service:
                        envoy_grpc: {cluster_name: picker}
                      # Without the picker, a client's own header would choose where Envoy connects.
                      failure_mode_allow: false
                      message_timeout: 3600s
                      processing_mode:
                        request_header_mode: SEND
                        request_body_mode: FULL_DUPLEX_STREAMED
                        request_trailer_mode: SEND
                        response_header_mode: SEND
                        response_body_mode: FULL_DUPLEX_STREAMED
                        response_trailer_mode: SEND
                  - name: router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
    - name: replicas
      type: ORIGINAL_DST
      lb_policy: CLUSTER_PROVIDED
      original_dst_lb_config: {use_http_header: true, http_header_name: x-gateway-destination-endpoint}
      connect_timeout: 30s
      cleanup_interval: 3600s
      circuit_breakers:
        thresholds: [{max_connections: 1000000, max_pending_requests: 1000000, max_requests: 1000000}]
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          common_http_protocol_options: {idle_timeout: 4s}  # the engines close an idle connection after 5 s
          explicit_http_config: {http_protocol_options: {}}
    - name: picker
      connect_timeout: 30s
      circuit_breakers:
        thresholds: [{max_connections: 1000000, max_pending_requests: 1000000, max_requests: 1000000}]
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http2_protocol_options: {max_concurrent_streams: 1000000}}
      load_assignment:
        cluster_name: picker
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: 127.0.0.1, port_value: 9002}
