"""What runs beside the service: a local Kafka, images, manifests and dashboards."""
