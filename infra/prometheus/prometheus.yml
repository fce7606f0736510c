global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: swe-events
    static_configs:
      - targets: ["monitor:8600"]
