"""What users keep: results, manifests and encrypted engines."""
