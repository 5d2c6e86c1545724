# TOKENTAPE_API_KEYS=tenant:key docker compose -f infra/compose.yaml up --build
# On an NVIDIA GPU, add: -f infra/compose.gpu.yaml
name: tokentape

x-role: &role
  build: { context: .., dockerfile: infra/Dockerfile, target: slim }
  restart: unless-stopped
  stop_grace_period: 30s
  depends_on:
    kafka: { condition: service_healthy }
  healthcheck:
    test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:9100/ready', timeout=4)"]
    interval: 15s
    timeout: 5s
    start_period: 30m

x-settings: &settings
  TOKENTAPE_KAFKA: kafka:9092
  TOKENTAPE_METRICS_HOST: 0.0.0.0
  TOKENTAPE_METRICS_PORT: "9100"

services:
  kafka:
    image: apache/kafka:4.1.2
    restart: unless-stopped
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: "0"
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
    volumes: [kafka:/var/lib/kafka/data]
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "127.0.0.1:9092"]
      interval: 30s
      timeout: 20s
      start_period: 2m
      start_interval: 3s

  worker:
    <<: *role
    build: { context: .., dockerfile: infra/Dockerfile, target: cuda }
    command: [worker]
    environment:
      <<: *settings
      TOKENTAPE_MODEL: ${TOKENTAPE_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
      HF_TOKEN:
    volumes: [models:/data]

  processor:
    <<: *role
    command: [processor]
    environment: *settings

  edge:
    <<: *role
    command: [edge, --host, 0.0.0.0]
    environment:
      <<: *settings
      TOKENTAPE_API_KEYS: ${TOKENTAPE_API_KEYS:?set it to TENANT:KEY}
    ports: ["127.0.0.1:8000:8000"]
    volumes: [edge:/data]

volumes:
  kafka:
  models:
  edge:
