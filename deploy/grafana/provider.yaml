apiVersion: 1
providers:
  - name: sparch
    type: file
    options: {path: /etc/grafana/dashboards}
