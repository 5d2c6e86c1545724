"""What durability costs: the pipeline on real Kafka, beside a baseline for each figure."""
