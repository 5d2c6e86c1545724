"""The log on Apache Kafka: aiokafka for topics and groups, Faust for folds."""
