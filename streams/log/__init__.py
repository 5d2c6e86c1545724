"""Two logs behind one interface: Apache Kafka, and SQLite inside the process."""
