apiVersion: 1
providers:
  - name: swe-events
    type: file
    options:
      path: /etc/grafana/dashboards
