"""What several patches know of Dynamo: its lock, its cache, its options and its skipped frames."""
