"""MLflow: recording runs, and the model flavor."""
