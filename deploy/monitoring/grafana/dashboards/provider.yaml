apiVersion: 1
providers:
  - name: rowbank
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
