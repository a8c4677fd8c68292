"""Finding the models, engines and runs that settings name: on disk, on the hub or in MLflow."""
