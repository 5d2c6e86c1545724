"""A local Apache Kafka, from Apache's own jars."""
