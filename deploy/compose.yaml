# SPARCH_MODELS=$PWD/models docker compose -f deploy/compose.yaml up
name: sparch

services:
  sparch:
    image: sparch:cpu
    build: {context: .., target: cpu}
    ports: ["127.0.0.1:8001:8001"]
    volumes:
      - type: bind
        source: ${SPARCH_MODELS:?set it to the absolute path of a model repository}
        target: /models
        read_only: true
        bind: {create_host_path: false}
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # Longer than --drain-timeout.
    stop_grace_period: 20s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      # Whoever can connect may look, and nobody can log in.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/sparch.json
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/sparch.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/sparch.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/sparch.json:ro
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  prometheus:
