# A whole run on one machine. docs/deployment.md says how to start it.
name: swe-events

x-store-keys: &store-keys
  AWS_ACCESS_KEY_ID: swe-events
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?put a secret of your own in infra/compose/.env}

x-environment: &environment
  <<: *store-keys
  AWS_DEFAULT_REGION: us-east-1
  SGLANG_ADMIN_API_KEY: ${ADMIN_KEY:?put a secret of your own in infra/compose/.env}
  SWE_EVENTS_ENGINE_KEY: ${ADMIN_KEY:?put a secret of your own in infra/compose/.env}
  HF_TOKEN: ${HF_TOKEN:-}
  # The trainer and the engine share this machine's cores, and a thread that spins keeps one from the other.
  OMP_WAIT_POLICY: PASSIVE

x-confined: &confined
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-backends: &backends
  kafka: {condition: service_healthy}
  bucket: {condition: service_completed_successfully}

x-ready: &ready
  test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8700/readyz"]
  interval: 5s
  start_period: 10m  # The first start downloads the model.

x-service: &service
  <<: *confined
  image: swe-events
  pull_policy: never  # `bucket` builds it.
  environment: *environment
  volumes:
    - ./services.toml:/etc/swe-events/services.toml:ro
    - ${CONFIG_DIR:-./run}:/config:ro
    - home:/home/swe-events
    - staging:/staging
  depends_on: *backends
  healthcheck: *ready
  restart: unless-stopped

services:
  kafka:
    <<: *confined
    image: apache/kafka:4.3.2
    environment:
      CLUSTER_ID: c3dlLWV2ZW50cy1rYWZrYQ
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: SERVICES
      KAFKA_LISTENERS: SERVICES://0.0.0.0:9092,CONTROLLER://127.0.0.1:9093,HOST://0.0.0.0:9094
      KAFKA_ADVERTISED_LISTENERS: SERVICES://kafka:9092,HOST://127.0.0.1:9094
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: SERVICES:PLAINTEXT,CONTROLLER:PLAINTEXT,HOST:PLAINTEXT
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      # One node holds everything, so a record must be on disk before it is acknowledged.
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_OFFSETS_TOPIC_NUM_PARTITIONS: 1
      KAFKA_LOG_FLUSH_INTERVAL_MESSAGES: 1
      # The defaults forget a worker's place after seven days, and turn a mistyped name into a topic.
      KAFKA_OFFSETS_RETENTION_MINUTES: 5256000
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
    ports: ["127.0.0.1:9094:9094"]
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      test: [CMD, bash, -c, "exec 3<>/dev/tcp/127.0.0.1/9092"]
      interval: 3s
      start_period: 2m
    restart: unless-stopped
    stop_grace_period: 1m

  s3:
    <<: *confined
    image: chrislusf/seaweedfs:4.18
    user: "1000:1000"
    command:
      - server
      - -dir=/data
      # Only the S3 port asks for a key, so the others stay inside the container.
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
      - -master.peers=none
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=256
      - -volume.max=0
    environment: *store-keys
    volumes: ["s3:/data"]
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8333/healthz"]
      interval: 3s
      start_period: 2m
    restart: unless-stopped
    stop_grace_period: 1m

  # SeaweedFS makes a bucket at its first write.
  bucket:
    <<: *confined
    image: swe-events
    build: {context: ../.., dockerfile: infra/Dockerfile}
    pull_policy: build
    command:
      - python
      - -c
      - import boto3; boto3.client("s3", endpoint_url="http://s3:8333").put_object(Bucket="runs", Key="made", Body=b"1")
    environment: {<<: *environment, AWS_MAX_ATTEMPTS: 10}
    depends_on:
      s3: {condition: service_healthy}

  trainer:
    <<: *service
    command: [swe-events, trainer, /etc/swe-events/services.toml]
    restart: on-failure  # It exits after the last step.
    stop_grace_period: 5m  # It finishes its step, and writes a checkpoint.

  feeder:
    <<: *service
    command: [swe-events, feeder, /etc/swe-events/services.toml]

  engine:
    <<: *service
    command: [swe-events, engine, /etc/swe-events/services.toml]

  controller:
    <<: *service
    # One that was killed has left its copy of the model.
    command: [sh, -c, "rm -rf /staging/swe-events-*; exec swe-events controller /etc/swe-events/services.toml"]

  rollout:
    <<: *service
    command: [swe-events, rollout, /etc/swe-events/services.toml]
    # Compose stops these after the workers, which need them while they drain.
    depends_on:
      <<: *backends
      engine: {condition: service_started}
      controller: {condition: service_started}
    stop_grace_period: 90s

  monitor:
    <<: *service
    command: [swe-events, monitor, /etc/swe-events/services.toml]
    ports: ["127.0.0.1:8600:8600"]
    healthcheck:
      <<: *ready
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8600/healthz"]

  doctor:
    <<: *service
    profiles: [tools]
    command: [swe-events, doctor, /etc/swe-events/services.toml]
    depends_on: {}
    healthcheck: {disable: true}
    restart: "no"

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ../prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    <<: *confined
    image: grafana/grafana:12.3.1
    environment:
      # Anyone on this machine may look, and there is no account with a known password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../grafana/dashboards:/etc/grafana/dashboards:ro
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  home:  # The model's download, and the trainer's local checkpoints.
  kafka:
  prometheus:
  s3:
  staging:  # The controller's copy of the weights, which the engine reads.
